"""File locks that end with their process, also on a file system that has no `flock`."""

import errno
from pathlib import Path

import filelock

LEASE = ".lease"  # ends the name of the file that stands in for a lock
LEASE_SECONDS = 20.0
_NO_LOCKS = (errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP)


def acquired(path: Path, timeout: float = -1) -> filelock.BaseFileLock:
    """The lock, held. Raises `TimeoutError` if a live process keeps it for `timeout` seconds.

    Without the system's locks it is a lease, which its holder renews. One that is not renewed is
    taken over, from any machine, once it has been watched for its whole term.
    """
    lock: filelock.BaseFileLock = filelock.FileLock(path, fallback_to_soft=False)
    try:
        lock.acquire(timeout)
    except OSError as error:
        if error.errno not in _NO_LOCKS:
            raise
        lock = filelock.SoftFileLease(f"{path}{LEASE}", lease_duration=LEASE_SECONDS)
        lock.acquire(timeout if timeout < 0 else timeout + 1.5 * LEASE_SECONDS)
    return lock
