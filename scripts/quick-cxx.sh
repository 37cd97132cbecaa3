#!/usr/bin/env bash
# A CXX for the DeepSpeed ops that the tests use. Most of a build is parsing torch's headers for each file,
# so those are parsed once. Nothing is optimised: never time an op that this built.
set -euo pipefail
[[ "$*" == *TORCH_EXTENSION_NAME*" -c "* ]] || exec c++ "$@"
header="$TORCH_EXTENSIONS_DIR/torch.h"
alike=(-O0 -g0 -march=native -fopenmp)
(
  flock 9
  if [ ! -e "$header.gch" ]; then
    echo "#include <torch/extension.h>" >"$header"
    mapfile -t given < <(grep -oE -- '-isystem \S+|-std=\S+|-fPIC|-DTORCH_API\S+' <<<"$*" | tr ' ' '\n')
    c++ -x c++-header "${given[@]}" "${alike[@]}" "$header" -o "$header.partial"
    mv "$header.partial" "$header.gch"
  fi
) 9>"$header.lock"
exec c++ -include "$header" -Winvalid-pch "$@" "${alike[@]}"
