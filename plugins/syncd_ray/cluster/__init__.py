"""Ray's storage on nodes that share no filesystem. See docs/clusters.md.

A trial writes a checkpoint to its own disk (`writing`), and the callback seals it once Ray says
that it is whole (`session`). Each node's `agent` uploads its part to a hidden place in the store,
and the `publisher` beside the driver moves the parts into the tree in one commit. The `registry`
decides what is sent, kept and removed, and the `kv` tells readers where a checkpoint is.
"""
