"""Times `/v1/embeddings` against sentence-transformers in process, and writes the results into docs/performance.md.

The checkpoints have seeded weights and the sizes of real ones. The script needs tests/requirements-full.txt.
"""

import argparse
import json
import random
import subprocess
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import performance_page
import sentence_transformers
import torch
import transformers
from huggingface_hub import hf_hub_download
from performance_page import Row, highlight_loss
from servers import address_flags, free_ports, running_server

MAX_TOKENS = 512
SPECIAL_TOKENS = 2
PEER_BATCH_SIZES = (32, 256)

# Each has its model type, and the settings in which it differs from that type's defaults.
MODELS: dict[str, tuple[str, dict[str, Any]]] = {
    "BERT-base": ("bert", {}),
    "MPNet-base": ("mpnet", {"max_position_embeddings": 514}),
    "ModernBERT-base": ("modernbert", {}),
    "MiniLM-L6": ("bert", {"hidden_size": 384, "intermediate_size": 1536, "num_hidden_layers": 6}),
    "Qwen3-0.6B": (
        "qwen3",
        {
            "hidden_size": 1024,
            "intermediate_size": 3072,
            "num_hidden_layers": 28,
            "num_attention_heads": 16,
            "num_key_value_heads": 8,
        },
    ),
}


class Workload(NamedTuple):
    """`callers` each send requests of `texts` texts, whose lengths in tokens are spread evenly over a range."""

    callers: int
    texts: int
    shortest: int
    longest: int

    def title(self) -> str:
        lengths = str(self.longest) if self.shortest == self.longest else f"{self.shortest} to {self.longest}"
        return f"{self.callers} × {self.texts} × {lengths}"

    def mean_tokens(self) -> float:
        return (self.shortest + self.longest) / 2


ONE_TEXT = Workload(1, 1, 12, 12)
GPU_WORKLOADS = (
    Workload(8, 32, 512, 512),
    Workload(8, 128, 128, 128),
    Workload(8, 64, 8, 512),
    Workload(64, 1, 128, 128),
)
CPU_WORKLOADS = (Workload(1, 4, 512, 512), Workload(1, 16, 128, 128), Workload(1, 32, 8, 128))


def write_checkpoint(name: str, tokenizer: Any, folder: Path) -> None:
    kind, settings = MODELS[name]
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(kind, **settings)
    transformers.AutoModel.from_config(config).save_pretrained(folder)
    tokenizer.save_pretrained(folder)


def peer_rate(model: Any, words: list[str], workload: Workload, seconds: float) -> float:
    """Returns the texts a second at the better batch size. A call has the texts of all callers, which it may sort."""
    rng = random.Random(0)
    count = workload.callers * workload.texts
    lengths = [
        round(workload.shortest + (workload.longest - workload.shortest) * (it + 0.5) / count) for it in range(count)
    ]
    texts = [" ".join(rng.choices(words, k=length - SPECIAL_TOKENS)) for length in lengths]

    def rate(batch_size: int) -> float:
        model.encode(texts, batch_size=batch_size)
        start = time.perf_counter()
        calls = 0
        while time.perf_counter() - start < seconds:
            model.encode(texts, batch_size=batch_size)
            calls += 1
        return calls * count / (time.perf_counter() - start)

    return max(map(rate, {min(size, count) for size in PEER_BATCH_SIZES}))


def served_rate(vkserve: list[str], url: str, workload: Workload, seconds: float) -> float:
    """Returns the texts a second. `bench` fails if an answer under load differs from the answer alone."""
    shape = f"{workload.texts}x{workload.shortest - SPECIAL_TOKENS}..{workload.longest - SPECIAL_TOKENS}"
    flags = [f"--url={url}", f"--text={shape}", f"--concurrency={workload.callers}", f"--duration={seconds}s"]
    report = subprocess.run([*vkserve, "bench", "model", *flags, "--json=-"], check=True, stdout=subprocess.PIPE).stdout
    return float(json.loads(report)["models"][0]["throughput"] * workload.texts)


def compare(name: str, tokenizer: Any, folder: Path, options: argparse.Namespace) -> Iterator[Row]:
    is_cpu = options.device == "cpu"
    workloads = (*(CPU_WORKLOADS if is_cpu else GPU_WORKLOADS), ONE_TEXT)
    write_checkpoint(name, tokenizer, folder)

    ports = free_ports()
    flags = [f"--device={options.device}", f"--precision={'f32' if is_cpu else 'f16'}", *address_flags(ports)]
    with running_server([*options.vkserve, "serve", f"model={folder}", *flags], ports):
        url = f"http://127.0.0.1:{ports['http']}"
        rates = [served_rate(options.vkserve, url, workload, options.seconds) for workload in workloads]

    peer = sentence_transformers.SentenceTransformer(str(folder), device="cpu" if is_cpu else "cuda")
    peer.to(torch.float32 if is_cpu else torch.float16)
    words = sorted(word for word in tokenizer.vocab if word.isascii() and word.isalpha() and 5 <= len(word) <= 7)
    for workload, ours in zip(workloads, rates, strict=True):
        theirs = peer_rate(peer, words, workload, options.seconds)
        if workload == ONE_TEXT:
            cells = [f"{1000 / rate:.2f} ms" for rate in (ours, theirs)]
        else:
            cells = [f"{rate * workload.mean_tokens():,.0f}" for rate in (ours, theirs)]
        yield [name, workload.title(), *cells, highlight_loss(f"{ours / theirs:.2f}", ours < theirs)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    performance_page.add_arguments(parser)
    parser.add_argument("--device", default="vulkan:0", help="`cpu` runs in f32, and a GPU in f16")
    parser.add_argument("--models", nargs="+", choices=MODELS, default=list(MODELS))
    parser.add_argument("--seconds", type=float, default=6, help="how long each figure is measured")
    parser.add_argument("--tokenizer", help="BERT's tokenizer.json, which by default is downloaded")
    options = parser.parse_args()

    block = "text_cpu" if options.device == "cpu" else "text_gpu"
    page = performance_page.Page(options.page, [block])
    file = options.tokenizer or hf_hub_download("sentence-transformers/all-MiniLM-L6-v2", "tokenizer.json")
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_file=file, model_max_length=MAX_TOKENS, pad_token="[PAD]"
    )
    tokenizer.backend_tokenizer.no_truncation()
    tokenizer.backend_tokenizer.no_padding()

    rows: list[Row] = [["Model", "Callers × texts × tokens", "vkserve", "sentence-transformers", "Ratio"]]
    for name in options.models:
        with tempfile.TemporaryDirectory() as folder:
            rows += compare(name, tokenizer, Path(folder), options)
    peers = [f"sentence-transformers {sentence_transformers.__version__}", f"PyTorch {torch.__version__}"]
    machine = performance_page.describe_machine(options.vkserve, options.device)
    page.write_block(block, performance_page.format_block(rows, machine, peers))


if __name__ == "__main__":
    main()
