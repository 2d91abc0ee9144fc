"""Prints what the commands found, for people."""

import json
from collections.abc import Mapping, Sequence
from typing import Any

from rich import box
from rich.console import Console
from rich.table import Column, Table

from quantmesh.plan_file import plan_as_yaml

# A longer value of a quantization setting is cut short.
_SETTING_CHARACTERS = 400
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


_RESIDENCES = {
    "memory": "lie in shared memory",
    "cached_disk": "lie on a disk, and be cached in memory",
    "table_on_disk": "lie on a disk, from which only the needed rows of the table of n-grams are read",
    "paged_disk": "lie on a disk, and be read from it as steps need them, which is slow",
}


def print_inspection(found: Mapping[str, Any]) -> None:
    console = Console(highlight=False, markup=False, emoji=False, soft_wrap=True)
    _print_architecture(console, found)
    console.print(_tensor_table(found["groups"]), soft_wrap=False)
    console.print(f"Kernels: {found['instruction_set']}")
    _print_memory(console, found)
    if found["chat"]:
        _print_chat_formats(console, found["chat"])
    _print_quantization(console, found)
    if found["notices"]:
        console.print()
    for notice in found["notices"]:
        console.print(f"Note: {notice}")


def _print_architecture(console: Console, found: Mapping[str, Any]) -> None:
    experts = f", {found['experts']} experts" if found["experts"] else ""
    console.print(f"{found['model']}: {found['architecture']}, {found['parameters']:,} parameters, {found['dtype']}")
    console.print(
        f"{found['layers']} layers of {found['hidden_size']}, {found['heads']} heads on {found['kv_heads']} KV heads"
        f"{experts}, vocabulary {found['vocab_size']:,}, context {found['context']:,}"
    )


def _tensor_table(groups: Sequence[Mapping[str, Any]]) -> Table:
    numbers = (Column(title, justify="right") for title in ("Count", "Bits in\nfile", "Bits in\nmemory", "Memory"))
    table = Table(
        "Tensors", Column("Format", overflow="fold"), "Kernel", *numbers, box=box.SIMPLE_HEAD, padding=(0, 1, 0, 0)
    )
    for group in groups:
        table.add_row(
            group["role"],
            group["format"],
            group["kernel"],
            str(group["tensors"]),
            f"{group['file_bits']:.2f}",
            f"{group['memory_bits']:.2f}",
            _size(group["memory_bytes"]),
        )
    return table


def _print_memory(console: Console, found: Mapping[str, Any]) -> None:
    console.print(
        f"Memory for weights: {_size(found['memory_bytes'])}, "
        f"{found['memory_bytes'] / found['file_bytes']:.2f} times their size in the file"
    )
    console.print(f"On this machine, the weights would {_RESIDENCES[found['residence']]}")
    node = f"Nodes of {_size(found['node_memory_bytes'])}"
    if found["nodes"] is None:
        console.print(f"{node} are too small to hold a stage of it in memory")
    else:
        flag = f", with --pipeline-parallel-size {found['nodes']}" if found["nodes"] > 1 else ""
        console.print(f"{node} needed to hold it in memory: {found['nodes']}{flag}")
    console.print(
        f"KV cache: {_size(found['kv_bytes_per_token'])} for each token, "
        f"{_size(found['kv_bytes_per_context'])} for one full context"
    )
    if state := found["state_bytes_per_sequence"]:
        console.print(f"Recurrent state: {_size(state)} for each running request, and for each snapshot")


def _print_chat_formats(console: Console, chat: Mapping[str, Any]) -> None:
    tools_note = "" if chat["template_takes_tools"] else ", described in the first message"
    switches = "".join(f", switched by {name}" for name in chat["thinking_switches"])
    console.print(f"Tool calls: {chat['tool_call_format'] or 'not parsed'}{tools_note}")
    console.print(f"Reasoning: {chat['reasoning_format'] or 'none'}{switches}")


def _print_quantization(console: Console, found: Mapping[str, Any]) -> None:
    if found["plan"]:
        console.print(f"\nThe plan, for --quant-kwargs:\n{plan_as_yaml(found['plan'])}", end="")
    elif found["config"]:
        console.print("\nQuantization settings:")
        for key, setting in found["config"].items():
            value = json.dumps(setting["value"])
            if len(value) > _SETTING_CHARACTERS:
                value = value[:_SETTING_CHARACTERS] + "..."
            console.print(f"  {key} = {value}  ({setting['origin']})")


def print_status(found: Mapping[str, Any]) -> None:
    rows = [row for model in found["models"] for row in _status_rows(model)]
    rows += [(failure["name"], "failed", "", "", failure["cause"], "") for failure in found["failures"]]
    on_one_line = [[" ".join(str(cell).splitlines()) for cell in row] for row in rows]
    _print_rows(("MODEL", "STATE", "RANKS", "RESTARTS", "PROBLEM", "LAST RESTART"), on_one_line, "No model is deployed")
    for model in found["models"]:
        for name, path in sorted(model["adapters"].items()):
            print(f"{name} adapts {model['name']}: {path}")
    for node, size in sorted(found["prefix_cache_bytes"].items()):
        # In the JSON of a message, a number of 64 bits is text.
        if int(size):
            print(f"The prefix cache on {node} holds {_size(int(size))}")


def _status_rows(model: Mapping[str, Any]) -> list[tuple[Any, ...]]:
    """Returns a row for each of a model's replicas, or one row that says why it has none."""
    if not model["replicas"]:
        state = "asleep" if model["asleep"] else "no replicas"
        return [(model["name"], state, "", "", model["problem"], "")]
    rows = []
    for replica in model["replicas"]:
        ranks = " ".join(f"{rank['pid']}@{rank['node']}" for rank in replica["ranks"])
        note = replica["problem"] or replica["progress"]
        rows.append((model["name"], replica["state"], ranks, replica["restarts"], note, replica["last_restart_cause"]))
    return rows


def print_store(entries: Sequence[Mapping[str, Any]], prefixes: Sequence[Mapping[str, Any]]) -> None:
    rows = [
        (
            entry["key"][:12],
            _size(entry["bytes"]),
            "yes" if entry["in_use"] else "no",
            entry["last_used"][:16],
            entry.get("ranks", ""),
            entry.get("quantization") or "",
            entry["model"],
        )
        for entry in entries
    ]
    _print_rows(("KEY", "SIZE", "IN USE", "LAST USED", "RANKS", "METHOD", "MODEL"), rows, "The store is empty")
    if prefixes:
        prefix_rows = [
            (row["key"][:12], _size(row["bytes"]), row["last_used"][:16], row["folder"], row["model"])
            for row in prefixes
        ]
        print()
        _print_rows(("PREFIX CACHE", "SIZE", "LAST USED", "FOLDER", "MODEL"), prefix_rows, "")


def print_downloads(downloads: Sequence[Mapping[str, Any]]) -> None:
    rows = [(download["name"], _size(download["bytes"]), download["modified"]) for download in downloads]
    _print_rows(("MODEL", "SIZE", "DOWNLOADED"), rows, "No model has been downloaded")


def _print_rows(titles: Sequence[str], rows: Sequence[Sequence[Any]], if_empty: str) -> None:
    """Prints a table with one line for each row, however narrow the terminal, so that it can be searched."""
    if not rows:
        print(if_empty)
        return
    widths = [max(len(str(cell)) for cell in column) for column in zip(titles, *rows, strict=True)]
    for row in (titles, *rows):
        cells = [str(cell).ljust(width) for cell, width in zip(row, widths, strict=True)]
        print("  ".join(cells).rstrip())


def _size(byte_count: float) -> str:
    if byte_count >= 1e9:
        return f"{byte_count / 1e9:.2f} GB"
    if byte_count >= 1e6:
        return f"{byte_count / 1e6:.1f} MB"
    return f"{byte_count / 1e3:.1f} kB"
