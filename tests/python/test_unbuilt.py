"""CI's check that every source and test file is built, on a checkout of a few files."""

import subprocess

from servers import ROOT

BUILD = """
rule compile
  command = c++ -MD -MF $out.d -c $in -o $out
  depfile = $out.d
  deps = gcc
build used.o: compile ../used.cc
build excluded.o: compile ../excluded.cc
default used.o
"""


def test_it_names_each_file_that_no_build_or_test_run_takes(tmp_path):
    def check(files):
        for name, text in files.items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(text)
        subprocess.run("git init -q && ninja -C build", shell=True, cwd=tmp_path, check=True)
        command = [ROOT / ".ci/unbuilt", "build"]
        done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
        return done.returncode, sorted(done.stderr.splitlines()[1:])

    test = "def test_it(): ...\n"
    sound = {"build/build.ninja": BUILD, "used.cc": '#include "used.h"\n', "used.h": ""}
    assert check(sound | {"tests/python/test_run.py": test}) == (0, [])
    strays = dict.fromkeys(["excluded.cc", "a_test.cc", "b.cu", "c.h", "proto/d.proto"], "")
    strays |= dict.fromkeys(["tests/python/misnamed.py", "tests/other/test_astray.py"], test)
    assert check(strays) == (1, sorted(strays))
