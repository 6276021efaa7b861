"""The options that several commands share."""

from pathlib import Path
from typing import Annotated

import typer

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-360M-Instruct"
BEHAVIORS = "operator, language:CODE, framing, json, sort_direction, numbered_list, or a .toml file."
TARGETS = "a neuron such as L21/F2122 or L12/E3/F40, or a vector's .gguf or .safetensors file."

Model = Annotated[str, typer.Option(help="A Hugging Face name, or a folder.")]
Behavior = Annotated[str | None, typer.Option(help=BEHAVIORS, show_default="operator")]
Ask = Annotated[str | None, typer.Option(help='In place of --behavior, a sentence such as "Answer with a poem."')]
Regex = Annotated[
    str | None, typer.Option(help="What a reply that follows --ask contains.", show_default="the model judges")
]
Prompts = Annotated[
    Path | None,
    typer.Option(
        help="A text, CSV, JSON, Parquet or Excel file of prompts to measure on.", show_default="the behaviour's"
    ),
]
Column = Annotated[str | None, typer.Option(help="The column or key of --prompts.", show_default="prompt")]
Sheet = Annotated[str | None, typer.Option(help="The sheet of --prompts, if several have prompts.")]
Out = Annotated[
    Path | None, typer.Option(help="A folder for the results. A later command builds on the replies in it.")
]
Layers = Annotated[
    str | None, typer.Option(help="Layers, such as 21, 16:28 (end excluded) or 3,7,9.", show_default="all")
]
Device = Annotated[
    str | None,
    typer.Option(help="cpu, cuda:1, mps, or auto to split the model over GPUs.", show_default="a GPU, if any"),
]
Dtype = Annotated[
    str | None, typer.Option(help="float32, bfloat16 or float16.", show_default="float32 on a CPU, else the model's")
]
Memory = Annotated[
    float | None,
    typer.Option(min=0.001, help="The most to use beyond the model, in GiB.", show_default="half of what is free"),
]
Sae = Annotated[
    list[Path] | None,
    typer.Option(help="A folder that SAELens saved, whose features are searched; repeat it.", show_default="neurons"),
]
AnyModel = Annotated[bool, typer.Option("--any-model", help="Allow an SAE that was trained on another checkpoint.")]
