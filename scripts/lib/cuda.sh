# shellcheck shell=bash
# Finds a CUDA compiler, or gets NVIDIA's from pip.

has_gpu() { [[ $(nvidia-smi -L 2>/dev/null) == GPU* ]]; }

# The newest major version of CUDA that the driver runs. With no driver, any will do.
driver_cuda() {
  local pattern='CUDA[A-Za-z ]* Version *: *([0-9]+)'
  if [[ $(nvidia-smi 2>/dev/null) =~ $pattern ]]; then echo "${BASH_REMATCH[1]}"; else echo 99; fi
}

# Whether this nvcc is 12.4 or newer, suits the driver, and gets on with the host's compiler.
nvcc_works() {
  mkdir -p build
  cat >build/probe.cu <<END
static_assert(__CUDACC_VER_MAJOR__ * 100 + __CUDACC_VER_MINOR__ >= 1204, "nvcc is too old");
static_assert(__CUDACC_VER_MAJOR__ <= $(driver_cuda), "nvcc is newer than the driver");
__global__ void Probe() {}
END
  "$1" -std=c++20 -c build/probe.cu -o build/probe.o && return
  echo "So $1 won't do." >&2
  return 1
}

# Sets CUDACXX, where CMake looks, to a working nvcc if the machine has one.
find_nvcc() {
  local nvcc
  for nvcc in "${CUDACXX:-nvcc}" /usr/local/cuda/bin/nvcc "$PWD/build/cuda/nvidia/cu13/bin/nvcc"; do
    if nvcc=$(command -v "$nvcc") && nvcc_works "$nvcc"; then
      export CUDACXX=$nvcc
      return
    fi
  done
  return 1
}

# pip has nvcc only for CUDA 13.
install_nvcc() {
  (($(driver_cuda) >= 13)) || return
  say "Installing nvcc in build/cuda"
  pip install --quiet --upgrade --target build/cuda \
    nvidia-{cuda-nvcc,cuda-crt,cuda-runtime,cuda-cccl,cuda-culibos,nvvm}'==13.0.*' || return
  # nvcc and CMake expect a toolkit's names for these.
  ln -sfn lib build/cuda/nvidia/cu13/lib64
  ln -sf libcudart.so.13 build/cuda/nvidia/cu13/lib/libcudart.so
  find_nvcc
}

# Sets ATTND_CUDA, for CMake, to ON or OFF. If it was either already, it stays so.
choose_cuda() {
  local wanted=${ATTND_CUDA:-AUTO}
  case $wanted in
    OFF) return ;;
    ON | AUTO) ;;
    *) die "ATTND_CUDA is '$wanted', but must be AUTO, ON or OFF." ;;
  esac
  ATTND_CUDA=ON
  find_nvcc && return
  if [[ $wanted == ON ]] || has_gpu; then
    install_nvcc && return
    local why="there is no nvcc 12.4 or newer that suits this machine and its driver"
    [[ $wanted == AUTO ]] || die "ATTND_CUDA is ON, but $why."
    say "attnd will run on the CPU: $why. Install the CUDA Toolkit to use the GPU."
  fi
  ATTND_CUDA=OFF
}
