"""Devices of type GPU on a machine with no card, for tests. WORKSPACE.md has their limits.

`launch.environment` gives them to a new process and to all that it starts. In such a process,
`runtime.take` says what they have copied and launched.
"""
