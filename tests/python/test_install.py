import os
import subprocess

import pytest

from servers import BIN, ROOT, serve


def run(*command, **variables):
    done = subprocess.run(
        command, capture_output=True, text=True, env=os.environ | variables, check=False
    )
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


@pytest.fixture(scope="module")
def prefix(tmp_path_factory):
    """An installation that has since been moved."""
    if not (BIN.parent / "cmake_install.cmake").exists():
        pytest.skip(f"{BIN} is not in a build folder")
    folder = tmp_path_factory.mktemp("installed")
    run("cmake", "--install", BIN.parent, "--prefix", folder / "first")
    return (folder / "first").rename(folder / "second")


def test_the_examples_build_against_the_package_and_run(prefix, tmp_path):
    # A user's headers may have the names that ours have in the repository.
    for name in ("common/file.h", "kernels/types/tensor.h"):
        (tmp_path / name).parent.mkdir(parents=True)
        (tmp_path / name).write_text("#error This is the user's header.\n")
    build = tmp_path / "build"
    flags = [f"-DCMAKE_PREFIX_PATH={prefix}", f"-DCMAKE_CXX_FLAGS=-I{tmp_path}"]
    run("cmake", "-GNinja", "-S", ROOT / "examples/cpp", "-B", build, *flags)
    run("cmake", "--build", build)

    assert run(build / "in_process").split() == ["2", "3", "4", "5"]
    with serve(binary=prefix / "bin/attnd") as address:
        steps = run(build / "session", ATTND_ADDRESS=address).splitlines()
    assert steps == [f"{length} [1, 1, 4, 64]" for length in (1, 2, 3)]


def test_a_c_program_opens_an_engine(prefix, tmp_path):
    (tmp_path / "main.c").write_text("""
        #include <attnd/c.h>
        #include <stdio.h>
        int main(void) {
          const char* flags[] = {"--device=cpu"};
          attnd_engine* engine;
          attnd_bytes reply;
          if (attnd_open(flags, 1, &engine, NULL)) return 1;
          printf("%d ", attnd_call(engine, "ListSessions", "", 0, &reply));
          attnd_free(&reply);
          printf("%d", attnd_call(engine, "Unheard", "", 0, NULL));
          attnd_close(engine);
        }
    """)
    (folder,) = {x.parent for x in prefix.rglob("libattnd.so")}
    flags = [f"-I{prefix}/include", f"-L{folder}", f"-Wl,-rpath,{folder}", "-lattnd"]
    run("cc", "-std=c99", "-Wall", "-Werror", tmp_path / "main.c", "-o", tmp_path / "main", *flags)
    assert run(tmp_path / "main") == "0 3"


@pytest.mark.parametrize(
    ("component", "absent"), [("client", ["hwy", "CUDAToolkit"]), ("kernels", ["gRPC", "Protobuf"])]
)
def test_a_component_needs_only_its_own_dependencies(prefix, tmp_path, component, absent):
    (tmp_path / "main.cc").touch()
    (tmp_path / "CMakeLists.txt").write_text(f"""
        cmake_minimum_required(VERSION 3.22)
        project(user LANGUAGES CXX)
        find_package(attnd REQUIRED COMPONENTS {component})
        add_executable(user main.cc)
        target_link_libraries(user PRIVATE attnd::{component})
    """)
    flags = [f"-DCMAKE_DISABLE_FIND_PACKAGE_{name}=ON" for name in absent]
    run("cmake", "-S", tmp_path, "-B", tmp_path / "build", f"-DCMAKE_PREFIX_PATH={prefix}", *flags)
