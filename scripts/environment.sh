# Sourced by the other scripts. `use_environment FOLDER PIP_ARGUMENTS...` makes the virtual
# environment if it is missing, installs into it unless that is done, and puts it on PATH.

use_environment() {
    local folder=$1 && shift
    [[ -x $folder/bin/python ]] || "${PYTHON:-python3}" -m venv "$folder"
    PATH="$(cd "$folder" && pwd)/bin:$PATH"
    local stamp
    stamp=$folder/installed-$({ echo "$PWD $*"; cat pyproject.toml scripts/*/requirements.txt; } | cksum | tr ' ' -)
    if [[ ! -e $stamp ]]; then
        echo "Installing into $folder: $*" >&2
        python -m pip install --quiet --disable-pip-version-check "$@"
        touch "$stamp"
    fi
}

use_full_environment() {
    use_environment "${VENV:-.venv}" --editable ".[arm,calibration,dev,docs,generate,mnn]" --requirement scripts/scoreboard/requirements.txt
    # Its own requirements are a training and audio stack that the model does not use.
    use_environment "${VENV:-.venv}" --no-deps f5-tts==1.1.22
    # As pip does for a wheel. Without it, PYTHONDONTWRITEBYTECODE makes each child process compile.
    python -m compileall -q patcher model_patches
}

# `use_python FOLDER VERSION PIP_ARGUMENTS...` installs into that Python, from conda-forge.
use_python() {
    [[ -x $1/bin/python ]] || micromamba create --quiet --yes --prefix "$(realpath -m "$1")" -c conda-forge "python=$2"
    uv pip install --quiet --python "$1/bin/python" "${@:3}"
}
