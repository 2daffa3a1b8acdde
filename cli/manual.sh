#!/bin/sh
# Prints the man page, whose sections are the commands' own help.
# usage: manual.sh QUANTCHECK
set -eu
quantcheck=$1

verbatim() {
    help=$("$quantcheck" "$@")
    echo .nf
    printf '%s\n' "$help" | sed -e 's/\\/\\e/g' -e 's/-/\\-/g' -e 's/^/\\\&/'
    echo .fi
}

printf '.TH QUANTCHECK 1 "" "%s"\n' "$("$quantcheck" --version)"
printf '.SH NAME\nquantcheck \\- check low-bit GEMM kernels and quantized checkpoints\n'
echo .SH DESCRIPTION
verbatim --help
for command in verify vectors inspect quantize dequantize compare bench; do
    echo ".SH $command" | tr '[:lower:]' '[:upper:]'
    verbatim "$command" --help
done
