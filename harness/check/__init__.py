"""`harness check`: proves an installation on this machine's own device.

`command` and `supervisor` run in the parent process, which never imports JAX and so holds none of a GPU's memory.
Each of the `steps` runs in a child process of its own, `worker`, so that a crash or a hang stops nothing else.
"""
