name: checks

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

env:
  # On Linux, the default build of torch brings CUDA's libraries, which fill a runner's disk.
  UV_TORCH_BACKEND: cpu

jobs:
  checks:
    runs-on: ubuntu-latest
    timeout-minutes: 60
    steps:
      - uses: actions/checkout@v6
        with:
          persist-credentials: false
      - uses: actions/setup-python@v6
        with:
          python-version: "3.11"
          cache: pip
          cache-dependency-path: constraints.txt
      - uses: mamba-org/setup-micromamba@v3
      - name: Install torch for the CPU
        run: |
          python -m pip install "uv>=0.8,<1"
          python -m venv .venv
          uv pip install --python .venv --constraint constraints.txt torch
      - run: bash .ci/run

  # Other systems, and both ends of the supported range of torch, get every path and the tests of the numerics.
  elsewhere:
    strategy:
      fail-fast: false
      matrix:
        include:
          - { os: macos-latest, python: "3.13", torch: torch }
          - { os: windows-latest, python: "3.13", torch: torch }
          - { os: ubuntu-latest, python: "3.11", torch: "torch==2.11.*" }
          - { os: ubuntu-latest, python: "3.13", torch: torch }
    runs-on: ${{ matrix.os }}
    timeout-minutes: 45
    defaults:
      run:
        shell: bash
    steps:
      - uses: actions/checkout@v6
        with:
          persist-credentials: false
      - uses: actions/setup-python@v6
        with:
          python-version: ${{ matrix.python }}
      - name: Install
        env:
          TORCH: ${{ matrix.torch }}
        run: |
          python -m pip install "uv>=0.8,<1"
          uv pip install --system "$TORCH" --editable '.[dev]'
      - run: python benchmarks/accelerator.py --device cpu --small
      - run: >-
          python -m pytest -m 'not outside' tests/api/test_page.py tests/api/test_notebook.py tests/muon tests/schedules
          tests/stored tests/logits/test_distillation.py tests/kernels/test_blocks.py tests/kernels/test_devices.py
          tests/trainer/test_clock.py tests/trainer/test_loss.py tests/trainer/test_memory.py
