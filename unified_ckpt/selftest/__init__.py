"""`selftest`: train, save, reshard and gather on the user's own devices, backend and storage.

The process that the launcher starts on each rank is a `supervisor`. It never touches a device. It runs the `checks`
in `worker` processes, so it can restart on fewer ranks, and can report and clean up after a crash or a hang.
"""
