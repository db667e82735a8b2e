"""Converts what earlier releases stored to the current format.

``wavelets.checkpoint`` also reads an earlier format: a header without the checksum of
the graph. ``docs/formats.md`` lists the formats, and ``tests/fixtures`` has files of
each.
"""
