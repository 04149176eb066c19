"""The manual's tables of whole requests, of the decoders and of the start-up."""

import functools

from . import cells, startup
from .results import Results

REQUEST_TITLES = {
    "wan_32760": {
        "stock": "Wan 14B, 480p, 81 frames: stock BF16",
        "int8": '**dit-surgery, `attention="int8"`**',
        "int8_sparse": "**The same, sparse at a quarter density after the first step**",
    },
    "flux_1024": {
        "stock": "FLUX.1, 1024²: stock BF16",
        "default": "**dit-surgery, default options**",
        "fp8": '**dit-surgery, `attention="fp8"`**',
    },
}
STAGE_TITLES = {"text": "Text", "steps": "Steps", "decoder": "Decoder", "rest": "The rest", "seconds": "All"}
DECODER_TITLES = {
    "wan_480p": "Wan 2.1, 480p, 81 frames, FP32",
    "wan_720p": "Wan 2.1, 720p, 81 frames, FP32",
    "wan_5b_720p": "Wan 2.2 5B, 720p, 121 frames, FP32",
    "flux_1024": "FLUX.1, 1024², BF16",
    "qwen_1328": "Qwen-Image, 1328², BF16",
}


def requests(results: Results) -> str:
    def row(case: str, name: str) -> list[str]:
        seconds = [cells.needed(results, "requests", case, name, stage) for stage in STAGE_TITLES]
        speedup = results.value("requests", case, name, "speedup")
        shown = f"**{speedup:.2f}x**" if speedup else ""
        return [REQUEST_TITLES[case][name], *(f"{value:.2f}" for value in seconds), shown]

    rows = (row(case, name) for case, titles in REQUEST_TITLES.items() for name in titles)
    return cells.table(["Four steps, in seconds", *STAGE_TITLES.values(), "Speed"], rows)


def decoders(results: Results) -> str:
    def row(name: str) -> list[str]:
        of = functools.partial(cells.needed, results, "decoders", name, "fused")
        stock_psnr = results.value("decoders", name, "fused", "stock_psnr")
        return [
            DECODER_TITLES[name],
            f"{cells.ms(of('ms'))} ({cells.ms(of('stock_ms'))})",
            f"{of('speedup'):.2f}x",
            f"{of('peak_gb'):.1f} ({of('stock_peak_gb'):.1f})",
            f"{of('psnr'):.1f}" + (f" ({stock_psnr:.1f})" if stock_psnr else ""),
        ]

    return cells.table(["Decoder", "Time, ms", "Speed", "Peak, GB", "PSNR, dB"], map(row, DECODER_TITLES))


def start_up(results: Results) -> str:
    titles = {startup.EMPTY: "With an empty cache", startup.WARMED: "After `surgery warm`"}
    fields = {"seconds": "To the end of the first step", "new_size_seconds": "Extra at a new size"}
    rows = (
        [title, *(f"{cells.needed(results, 'startup', startup.CASE, row, field):.2f}" for field in fields)]
        for row, title in titles.items()
    )
    return cells.table(["FLUX.1 in a new process, seconds", *fields.values()], rows)
