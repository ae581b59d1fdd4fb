"""Every step that touches the disk, interrupted by a crash, a power loss or an error."""

import contextlib
import errno
import gc
import itertools
import os
import stat
import types

import pytest

from cpu_tbe.live.errors import StorageFailed
from cpu_tbe_server.protocols.http.errors import status_of
from tests.live.models import SMALL_LOG, column, fill, opened, save

STEPS = ("writev", "fdatasync", "fsync", "replace", "ftruncate", "unlink")
pytestmark = pytest.mark.skipif(not hasattr(os, "fdatasync"), reason="the steps are Linux's")


def before_each_step(patch, hook):
    for name, real in [(name, getattr(os, name)) for name in STEPS]:

        def step(*arguments, name=name, real=real, **options):
            hook(name, real, *arguments)
            return real(*arguments, **options)

        patch.setattr(os, name, step)


def seen(live):
    status = live.status()
    return status.snapshot, status.revision, status.pinned, column(live, "a"), column(live, "b")


def script(live):
    """Each kind of write."""
    live.compactor.stop()  # it runs as a step instead
    steps = [lambda n=n: live.update(fill([n % 4], n), producer="p", sequence=n) for n in range(1, 11)]
    steps += [live.compact, lambda: live.rollback(live.status().revision - 1), lambda: live.refresh(1)]
    return [*steps, lambda: live.update(fill([5], 20)), lambda: live.refresh(2)]


@pytest.fixture
def two(root):
    save(root / "2", 2)
    return root


class Disk:
    """Knows what has been synced: each file's contents, and the folder's names."""

    def __init__(self, folder):
        self.folder, self.contents, self.names, self.kept = folder, {}, {}, {}

    def listing(self):
        names = {path.name: path.stat().st_ino for path in self.folder.glob("*")}
        for name, inode in names.items():  # held open, so that no number is used twice
            self.kept[inode] = self.kept.get(inode) or (self.folder / name).open("rb")
        return names

    def unsynced(self, inode):
        return os.pread(self.kept[inode].fileno(), 1 << 20, 0)

    def sync(self, descriptor):
        status, names = os.fstat(descriptor), self.listing()
        if not stat.S_ISDIR(status.st_mode):
            self.contents[status.st_ino] = self.unsynced(status.st_ino)
        elif os.path.samestat(status, self.folder.stat()):
            self.names = names

    def after_a_crash(self):
        """All that may be found: each unsynced change of a name has lasted or not, and so have the contents."""
        now = self.listing()
        choices = [{(name, self.names.get(name)), (name, now.get(name))} for name in sorted({*now, *self.names})]
        for names in itertools.product(*choices):
            for content in (lambda inode: self.contents.get(inode, b""), self.unsynced):
                yield tuple((name, content(inode)) for name, inode in names if inode and not name.endswith(".partial"))


@pytest.mark.slow
def test_a_crash_or_power_loss_at_every_step(two, tmp_path, monkeypatch):
    disk, states, images = Disk(tmp_path / "state"), [], {}

    def note():
        images.update(dict.fromkeys(disk.after_a_crash(), len(states)))

    def hook(name, _real, first, *_):
        note()
        if name in ("fsync", "fdatasync"):
            disk.sync(first)

    with monkeypatch.context() as patch:
        before_each_step(patch, hook)
        with opened(two, disk.folder, log_bytes=SMALL_LOG) as live:
            for step in [lambda: None, *script(live)]:
                step()
                states.append(seen(live))
                note()
            assert live.status().compactions == 1
    for file in disk.kept.values():
        file.close()
    assert len(images) > 40
    for number, (image, acknowledged) in enumerate(images.items()):
        (folder := tmp_path / f"crash{number}").mkdir()
        for name, content in image:
            (folder / name).write_bytes(content)
        with opened(two, folder) as live:
            assert seen(live) in states[max(0, acknowledged - 1) : acknowledged + 1], [name for name, _ in image]
            live.update(fill([0], 99))


@pytest.fixture
def quick_collections():
    """A refresh after a failed write collects garbage, which is slow among all that other tests have imported."""
    gc.freeze()
    yield
    gc.unfreeze()


@pytest.mark.usefixtures("quick_collections")
@pytest.mark.parametrize("failures_in_a_row", [1, 3])
@pytest.mark.slow
def test_a_failure_of_each_step_in_turn(two, tmp_path, monkeypatch, failures_in_a_row):
    refusals = 0
    for failing in itertools.count():
        calls, state = itertools.count(), tmp_path / f"state{failing}"

        def hook(name, real, *arguments, calls=calls, failing=failing):
            if failing <= next(calls) < failing + failures_in_a_row:
                if name == "writev":  # a disk that fills takes part of the bytes first
                    real(arguments[0], [arguments[1][0][:11]])
                raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

        with opened(two, state, log_bytes=SMALL_LOG) as live:
            with monkeypatch.context() as patch:
                before_each_step(patch, hook)
                for step in script(live):
                    before = seen(live)
                    try:
                        step()
                    except StorageFailed as error:
                        assert "No space left" in str(error) and seen(live) == before
                        refusals += 1
                    except Exception as error:
                        assert error.code == "cannot_roll_back" and before[1] == 0
            if writable := live.status().writable:
                live.update(fill([6], 30))
            last = seen(live)
        with opened(two, state) as live:
            # Only a refresh whose rename could not be synced is in doubt, and then nothing more was written.
            assert seen(live) == last or (not writable and seen(live)[:2] == (3 - last[0], last[1] + 1))
        if next(calls) <= failing:
            break
    assert refusals > 50


@pytest.mark.parametrize("file", ["log-*", "checkpoint"])
@pytest.mark.parametrize("mishap", ["deleted", "replaced", "cut"])
def test_no_update_is_acknowledged_that_a_restart_would_not_find(root, file, mishap):
    with opened(root) as live:
        live.update(fill([1], 5))
        (path,) = (root / ".state").glob(file)
        if mishap == "cut":
            os.truncate(path, 30)
        else:
            path.rename(root / "moved")
            if mishap == "replaced":
                path.write_bytes((root / "moved").read_bytes())
        with pytest.raises(StorageFailed, match="deleted, replaced or cut") as refused:
            live.update(fill([2], 6))
        assert (status_of(refused.value), live.status().writable, column(live)[1:3]) == (507, False, [5, 1])
        exported = root / ".state" / live.export().path
    with opened(exported, root / "new-state") as live:
        assert column(live)[1:3] == [5, 1]


@pytest.fixture
def small_disk(root, monkeypatch):
    """Writes fail once the files in the state folder, named or not, would take more than `size` bytes."""
    disk, real = types.SimpleNamespace(size=100_000), os.writev

    def used():
        return sum({(found := path.stat()).st_ino: found.st_size for path in (root / ".state").iterdir()}.values())

    def writev(descriptor, parts):
        unnamed = 0 if (found := os.fstat(descriptor)).st_nlink else found.st_size
        if (room := disk.size - used() - unnamed) <= 0:
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        return real(descriptor, [b"".join(parts)[:room]])

    monkeypatch.setattr(os, "writev", writev)
    return disk


@pytest.mark.parametrize("way_out", ["same snapshot", "newer snapshot", "after a restart", "more room"])
def test_a_disk_that_the_log_has_filled(root, small_disk, way_out):
    with contextlib.ExitStack() as stack:
        live = stack.enter_context(opened(root))
        with pytest.raises(StorageFailed, match=r"No space left.*discard_updates"):
            for sequence in itertools.count():
                live.update(fill(range(16), 5), producer="p", sequence=sequence)
        assert not live.status().writable and "No space left" in live.status().why_not_writable
        if way_out == "after a restart":
            stack.close()
            live = stack.enter_context(opened(root))
        elif way_out == "newer snapshot":
            save(root / "2", 1)
        if way_out == "more room":
            small_disk.size *= 2
        else:
            live.refresh(discard_updates=True)
        assert (live.status().writable, column(live)[0]) == (True, 5 if way_out == "more room" else 1)
        assert live.update(fill(range(16), 5), producer="p", sequence=0).duplicate
        live.update(fill(range(16), 6), producer="p", sequence=sequence)
