"""Converts what earlier releases stored to the current format.

No other module knows an earlier format. ``docs/formats.md`` lists the formats, and
``tests/fixtures`` has files of each.
"""
