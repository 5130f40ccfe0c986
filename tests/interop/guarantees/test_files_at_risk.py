"""No command loses a file that it reads, mixes two runs, or changes a file that it was not asked to."""

import fcntl
import os
import subprocess
import zipfile
from pathlib import Path

import pytest
import torch
from harness import Bag, Scorer, archive, assert_weights, checkpoint, output_of, refuse, run


@pytest.mark.parametrize(
    "line",
    [
        "apply-delta in.pt2 single -o single/model.safetensors",
        "materialize in.pt2 --weights split -o split/model-00001-of-00003.safetensors",
        "materialize in.pt2 --weights split -o split/model.safetensors.index.json",
        "extract split --max-shard-size 1 --dtype fp16 -o split",
        "extract single -o single",
        "apply-delta in.pt2 link -o single/model.safetensors",
        "apply-delta in.pt2 single/model.safetensors -o link",
        "make-delta in.pt2 single -o single/model.safetensors",
        "extract in.pt2 --map map.json -o map.json",
        "extract in -o in/extra/new.safetensors",
        "materialize in -o in/new.pt2",
        "externalize in --min-size 1 --to in/data/w -o out.pt2",
        "externalize in.pt2 --min-size 1 --to out -o ./out",
        f"externalize in.pt2 --min-size 1 --to single/model.safetensors -o {'n' * 300}",
    ],
)
def test_an_output_that_would_lose_a_file(line):
    archive(Scorer())
    for folder, flags in {"single": "", "split": "--max-shard-size 1"}.items():
        Path(folder).mkdir()
        run(f"extract in.pt2 {flags} -o {folder}")
    Path("link").symlink_to("single/model.safetensors")
    Path("map.json").write_text('{"rules": []}')
    zipfile.ZipFile("in.pt2").extractall()
    Path("in/extra").mkdir(exist_ok=True)
    refuse(line)


@pytest.mark.parametrize("sink", ["-o link.pt2", "--in-place"])
def test_writing_through_a_link_names_the_file_that_changes(sink):
    archive(Scorer(), "blob")
    Path("link.pt2").symlink_to("blob")
    new = {"head.bias": torch.ones(12)}
    assert str(Path("blob").resolve()) in run(f"apply-delta link.pt2 {checkpoint(new)} {sink}").stderr
    assert Path("link.pt2").is_symlink()
    assert_weights("link.pt2", new)


def test_an_update_in_place_says_that_other_names_change_too():
    archive(Scorer())
    os.link("in.pt2", "backup.pt2")
    assert "hard link" in run(f"apply-delta in.pt2 {checkpoint({'head.bias': torch.ones(12)})} --in-place").stderr


@pytest.mark.parametrize("second", ["new.pt2 --shard 1/2", "old.pt2 --shard 1/3"])
def test_shards_of_two_runs_are_not_one_checkpoint(second):
    for name in ("old", "new"):
        archive(Scorer(), f"{name}.pt2")
    Path("ranks").mkdir()
    run("extract old.pt2 --shard 0/2 -o ranks")
    run(f"extract {second} -o ranks")
    refuse("extract ranks -o whole", "different weights or for different numbers of ranks")


def preloading(source):
    Path("shim.c").write_text("#define _GNU_SOURCE\n#include <dlfcn.h>\n#include <fcntl.h>\n" + source)
    output_of("cc", "-shared", "-fPIC", "shim.c", "-o", "shim.so")
    return os.environ | {"LD_PRELOAD": str(Path("shim.so").resolve())}


@pytest.mark.parametrize("changed", ["new.safetensors", "in.pt2"])
def test_an_input_that_changes_while_it_is_read(changed):
    archive(Scorer())
    checkpoint({"head.bias": torch.ones(12)})
    os.utime(changed, (1, 1))
    # The first write of the output is a moment at which everything is open, and nothing is published.
    writes_to_input = preloading(f"""
        long pwrite(int file, const void* data, unsigned long size, long at) {{
          long (*real)(int, const void*, unsigned long, long) = dlsym(RTLD_NEXT, "pwrite");
          real(open("{changed}", O_WRONLY), "{{", 1, 8);
          return real(file, data, size, at);
        }}""")
    assert changed in run("apply-delta in.pt2 new.safetensors -o out.pt2", 2, env=writes_to_input).stderr
    assert not Path("out.pt2").exists()


def test_a_lock_holds_where_only_a_writer_may_take_it():
    as_on_nfs = preloading("""
        #include <errno.h>
        int flock(int file, int how) {
          if (how & LOCK_EX && (fcntl(file, F_GETFL) & O_ACCMODE) == O_RDONLY) { errno = EBADF; return -1; }
          return ((int (*)(int, int))dlsym(RTLD_NEXT, "flock"))(file, how);
        }""")
    archive(Bag({"a": torch.zeros(2)}))
    line = [os.environ["PT2"], "apply-delta", "in.pt2", checkpoint({"a": torch.ones(2)}), "-o", "in.pt2"]
    with open("in.pt2") as held:
        fcntl.flock(held, fcntl.LOCK_SH)
        waiting = subprocess.Popen(line, env=as_on_nfs)
        with pytest.raises(subprocess.TimeoutExpired):
            waiting.wait(0.5)
    assert waiting.wait() == 0
    assert_weights("in.pt2", {"a": torch.ones(2)})
