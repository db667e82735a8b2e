"""The domains of signals: how each kind of graph acts on a signal."""
