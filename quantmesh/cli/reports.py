"""Prints what the commands found, for people."""

import json
from collections.abc import Mapping, Sequence
from typing import Any

import yaml
from rich import box
from rich.console import Console
from rich.table import Column, Table

_MEASURES = {
    "tokens": "Tokens scored:         {:,}",
    "perplexity": "Perplexity:            {:.3f}",
    "reference_perplexity": "Reference perplexity:  {:.3f}",
    "kl": "KL for each token:     {:.5f}",
    "top1_agreement": "Top-1 agreement:       {:.1%}",
}


def print_evaluation(results: Mapping[str, float]) -> None:
    for name, value in results.items():
        print(_MEASURES[name].format(value))


def plan_as_yaml(plan: Mapping[str, Any]) -> str:
    return yaml.safe_dump(dict(plan), default_flow_style=None, sort_keys=False, width=200)


def print_inspection(found: Mapping[str, Any]) -> None:
    console = Console(highlight=False, markup=False, emoji=False, soft_wrap=True)
    experts = f", {found['experts']} experts" if found["experts"] else ""
    console.print(f"{found['model']}: {found['architecture']}, {found['parameters']:,} parameters, {found['dtype']}")
    console.print(
        f"{found['layers']} layers of {found['hidden_size']}, {found['heads']} heads on {found['kv_heads']} KV heads"
        f"{experts}, vocabulary {found['vocab_size']:,}, context {found['context']:,}"
    )
    numbers = (Column(title, justify="right") for title in ("Count", "Bits in\nfile", "Bits in\nmemory", "Memory"))
    table = Table(
        "Tensors", Column("Format", overflow="fold"), "Kernel", *numbers, box=box.SIMPLE_HEAD, padding=(0, 1, 0, 0)
    )
    for group in found["groups"]:
        bits = (f"{group[key]:.2f}" for key in ("file_bits", "memory_bits"))
        table.add_row(
            group["role"], group["format"], group["kernel"], str(group["tensors"]), *bits, _size(group["memory_bytes"])
        )
    console.print(table, soft_wrap=False)
    console.print(f"Kernels: {found['instruction_set']}")
    console.print(
        f"Memory for weights: {_size(found['memory_bytes'])}, "
        f"{found['memory_bytes'] / found['file_bytes']:.2f} times their size in the file"
    )
    console.print(
        f"KV cache: {_size(found['kv_bytes_per_token'])} for each token, "
        f"{_size(found['kv_bytes_per_context'])} for one full context"
    )
    if state := found["state_bytes_per_sequence"]:
        console.print(f"Recurrent state: {_size(state)} for each running request, and for each snapshot")
    if chat := found["chat"]:
        taught = "" if chat["template_takes_tools"] else ", described in the first message"
        switches = "".join(f", switched by {name}" for name in chat["thinking_switches"])
        console.print(f"Tool calls: {chat['tool_call_format'] or 'not parsed'}{taught}")
        console.print(f"Reasoning: {chat['reasoning_format'] or 'none'}{switches}")
    if found["plan"]:
        console.print(f"\nThe plan, for --quant-kwargs:\n{plan_as_yaml(found['plan'])}", end="")
    elif found["config"]:
        console.print("\nQuantization settings:")
        for key, setting in found["config"].items():
            value = json.dumps(setting["value"])
            console.print(f"  {key} = {value if len(value) <= 400 else value[:400] + '...'}  ({setting['origin']})")
    if found["notices"]:
        console.print()
    for notice in found["notices"]:
        console.print(f"Note: {notice}")


def print_status(found: Mapping[str, Any]) -> None:
    rows = []
    for model in found["models"]:
        for replica in model["replicas"]:
            ranks = " ".join(f"{rank['pid']}@{rank['node']}" for rank in replica["ranks"])
            note = replica["problem"] or replica["progress"]
            rows.append(
                (model["name"], replica["state"], ranks, replica["restarts"], note, replica["last_restart_cause"])
            )
        if not model["replicas"]:
            rows.append((model["name"], "asleep" if model["asleep"] else "no replicas", "", "", model["problem"], ""))
    rows += ((failure["name"], "failed", "", "", failure["cause"], "") for failure in found["failures"])
    on_one_line = [[" ".join(str(cell).splitlines()) for cell in row] for row in rows]
    _print_rows(("MODEL", "STATE", "RANKS", "RESTARTS", "PROBLEM", "LAST RESTART"), on_one_line, "No model is deployed")
    for model in found["models"]:
        for name, path in sorted(model["adapters"].items()):
            print(f"{name} adapts {model['name']}: {path}")


def print_store(entries: Sequence[Mapping[str, Any]]) -> None:
    rows = [
        (
            e["key"][:12],
            _size(e["bytes"]),
            "yes" if e["in_use"] else "no",
            e["last_used"][:16],
            e.get("ranks", ""),
            e.get("quantization") or "",
            e["model"],
        )
        for e in entries
    ]
    _print_rows(("KEY", "SIZE", "IN USE", "LAST USED", "RANKS", "METHOD", "MODEL"), rows, "The store is empty")


def _print_rows(titles: Sequence[str], rows: Sequence[Sequence[Any]], if_none: str) -> None:
    """Prints a table with one line for each row, however narrow the terminal, so that it can be searched."""
    widths = [max(len(str(cell)) for cell in column) for column in zip(titles, *rows, strict=True)]
    lines = (
        "  ".join(f"{cell!s:{width}}" for cell, width in zip(row, widths, strict=True)).rstrip()
        for row in (titles, *rows)
    )
    print("\n".join(lines) if rows else if_none)


def _size(count: float) -> str:
    scale, unit = next((scale, unit) for scale, unit in ((1e9, "GB"), (1e6, "MB"), (0, "kB")) if count >= scale)
    return f"{count / (scale or 1e3):.1f} {unit}" if unit != "GB" else f"{count / scale:.2f} GB"
