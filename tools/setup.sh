#!/bin/sh
# Creates the development environments. The Makefile runs it as `setup.sh venv` and `setup.sh openvdb`, and CI
# also as `setup.sh bpy`.
set -eu
cd "$(dirname "$0")/.."
root=$PWD
python_version=$(cat .python-version)

# Runs outside the checkout, where .python-version cannot point a pyenv shim at a version that is not installed.
install_uv() (
    cd /
    python=${PYTHON:-python3}
    if "$python" -m pip --version >/dev/null 2>&1; then
        "$python" -m pip install --quiet --upgrade --target "$root/.uv" uv
    elif "$python" -m venv "$root/.uv"; then
        "$root/.uv/bin/pip" install --quiet uv
    else
        echo "Cannot install uv: $python has neither pip nor venv. Install one of them, or put uv on PATH." >&2
        exit 1
    fi
)

create_venv() {
    uv=uv
    if ! uv --version >/dev/null 2>&1; then
        uv=$root/.uv/bin/uv
        [ -x "$uv" ] || install_uv
    fi
    case $(.venv/bin/python --version 2>/dev/null) in
    "Python $python_version".*) ;;
    *) "$uv" venv --quiet --clear --seed --python "$python_version" .venv ;;
    esac
    echo "Installing the dependencies into .venv"
    "$uv" pip install --quiet --python .venv/bin/python --editable '.[dev]'
}

create_openvdb_environment() {
    if [ ! -x .openvdb/bin/python ]; then
        if ! conda=$(command -v micromamba || command -v mamba || command -v conda); then
            echo "OpenVDB is not installed: it needs micromamba, mamba or conda on PATH, or OPENVDB_PYTHON." >&2
            return
        fi
        echo "Installing OpenVDB into .openvdb"
        rm -rf .openvdb
        # A range, because a conda-forge mirror may have OpenVDB for only one Python version.
        if ! "$conda" create --quiet --yes --prefix "$root/.openvdb" --override-channels --channel conda-forge \
            "python>=3.12,<=$python_version.99" openvdb numpy pip; then
            rm -rf .openvdb
            echo "OpenVDB is not installed: $conda create failed." >&2
            return
        fi
    fi
    # The API tests import vfx_stylize in this interpreter.
    .openvdb/bin/python -c 'import blosc, filelock, safetensors' 2>/dev/null ||
        .openvdb/bin/python -m pip install --quiet blosc filelock safetensors
}

# Debian's Blender has no Alembic, and Blender's own wheel is built for one Python version.
create_bpy_environment() {
    if ! .bpy/bin/python -m pip show --quiet bpy 2>/dev/null; then
        echo "Installing Blender's bpy into .bpy"
        conda=$(command -v micromamba || command -v mamba || echo conda)
        rm -rf .bpy
        "$conda" create --quiet --yes --prefix "$root/.bpy" --override-channels --channel conda-forge python=3.13 pip
        .bpy/bin/python -m pip install --quiet --no-compile "bpy>=5.3"
    fi
}

case ${1:-} in
venv) create_venv ;;
openvdb) create_openvdb_environment ;;
bpy) create_bpy_environment ;;
*) echo "Usage: $0 venv|openvdb|bpy" >&2 && exit 2 ;;
esac
