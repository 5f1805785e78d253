"""tests/hosts/host.c on each build of ggml whose bits the kernels must give."""

import shutil
from pathlib import Path

from harness import EMBEDDER, LLAMA, form, output_of, run, start

NAMES = ["debian", "debian-avx2", "ggml-native", "ggml-avx2"]


class GgmlBuild:
    def __init__(self, name, daemon, scratch):
        self.name, self.daemon, self.scratch, self.host = name, daemon, scratch, EMBEDDER
        self.env = {"LLAMA_BIN": str(LLAMA), "EXPERTD_KERNELS": "avx2" if name.endswith("avx2") else ""}
        if name == "debian-avx2":
            self.env["LLAMA_BIN"] = str(Path(shutil.copy(LLAMA / "libggml-cpu-haswell.so", scratch)).parent)
        elif name != "debian":
            self.host = form("hosts") / "host-symbolic"
            self.env |= {"LLAMA_BIN": "/none", "LD_LIBRARY_PATH": str(form(name) / "bin")}
            assert f"{form(name)}/bin/libggml-cpu.so" in run("ldd", self.host, env=self.env).stdout

    def compare(self, *arguments, **variables):
        """Returns the logits of stock without repacking, those of expertd with llama.cpp's defaults, and the
        second run's result."""
        env = self.env | variables
        stock, _ = output_of(start, self.scratch, self.host, *arguments, env=env)
        paged, result = output_of(
            self.daemon.launch, self.scratch, self.host, *arguments, env=env | {"HOST_DEFAULTS": "1"}
        )
        return stock, paged, result
