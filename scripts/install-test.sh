#!/usr/bin/env bash
# Installs the last commit from a wheel, then from a git URL, into a new environment. Each time,
# it follows the README with no extras, and then the tutorial and the examples. The LoRA example
# downloads a model.
set -euo pipefail
python=${1:-python3}
checkout=$(git -C "$(dirname "$0")" rev-parse --show-toplevel)
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT

"$python" -m venv "$work/venv"
pip=$work/venv/bin/pip
"$pip" wheel -q --no-deps -w "$work/dist" "git+file://$checkout"
export PATH=$work/venv/bin:$PATH

for source in "file://$(echo "$work"/dist/*.whl)" "git+file://localhost$checkout"; do
    rm -rf "$work/mes données"
    mkdir -p "$work/mes données"/{main/conf,main/trainers,tutorial}
    cd "$work/mes données"
    # A user's own folders of these names must not hide ours.
    echo 'raise SystemExit("the wrong trainers")' > main/trainers/__init__.py
    echo 'seed: [' > main/conf/config.yaml

    "$pip" install -q "$source"
    (cd main && launcher optimizer=sgd amp=fp16 log.level=warning)
    launcher init my-project
    (cd my-project && launcher log.level=warning)
    cp -r "$checkout/tests/program" .
    (cd program && python train.py -m hydra/sweeper=launcher x=1,2)

    "$pip" install -q "launcher[onnx,text] @ $source" peft
    (cd tutorial && python -P "$checkout/tests/tutorial.py")
    cp -r "$checkout/examples" .
    (cd examples/denoising && launcher --config-dir conf task=denoising log.level=warning)
    (cd examples/gpt && launcher -cd conf task=gpt "dataset.path=$checkout/docs/keys.md" log.level=warning)
    (cd examples/recommender && launcher --config-dir conf task=recommender log.level=warning)
    (cd examples/lora && launcher --config-dir conf task=lora log.level=warning)
    "$pip" uninstall -q -y launcher
done
