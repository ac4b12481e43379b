"""Sessions that another thread deletes."""

import time


def wait_for_sessions(client, count):
    """Gives the ids of those that are left."""
    deadline = time.monotonic() + 30
    while len(left := client.list_sessions()) > count and time.monotonic() < deadline:
        time.sleep(0.01)
    assert len(left) == count
    return {session.id for session in left}
