"""Code for a server's `sitecustomize` that makes its spawns fail."""

# Each byte of the file `refusals` makes the system refuse one process. The first two are refused.
REFUSES = """
    import errno, os, pathlib, subprocess
    refusals = pathlib.Path(__file__).with_name("refusals")
    refusals.write_bytes(b"xx")
    def execute(*arguments, real=subprocess.Popen._execute_child):
        if left := refusals.stat().st_size:
            os.truncate(refusals, left - 1)
            raise BlockingIOError(errno.EAGAIN, os.strerror(errno.EAGAIN))
        return real(*arguments)
    subprocess.Popen._execute_child = execute
"""
