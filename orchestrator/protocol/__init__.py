"""What the host and its workers both know: messages, ids, outcomes, selectors and masking.

A worker loads this on the cell's interpreter, so it imports only itself and the standard library.
"""
