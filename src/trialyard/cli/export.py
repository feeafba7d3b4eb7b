from pathlib import Path
from typing import Annotated

import typer


def export(
    exp: Annotated[
        str | None,
        typer.Argument(
            help="An experiment's name, id or folder, or a bundle. Default: the latest."
        ),
    ] = None,
    *,
    output: Annotated[Path, typer.Option("-o", "--output", help="The bundle's folder.")],
    trial: Annotated[
        str | None, typer.Option(metavar="N", help="A trial's number or id. Default: the best.")
    ] = None,
    onnx: Annotated[bool, typer.Option("--onnx", help="Add an ONNX file.")] = False,
    force: Annotated[
        bool, typer.Option("--force", help="Write into a folder that is not empty.")
    ] = False,
) -> None:
    """Write the best trial's model as a bundle, or else the files that it saved."""
    import os
    import shlex

    from trialyard.core.process import interruptible
    from trialyard.core.text import assignments, printable
    from trialyard.models.bundles.folder import bundle_stamp, current_bundle
    from trialyard.models.bundles.guide import is_foreign
    from trialyard.models.bundles.manifest import GUIDE, NAME
    from trialyard.results.experiment import open_experiment
    from trialyard.results.locate import folders_named
    from trialyard.serving.export import copy_bundle, export, trial_to_export
    from trialyard.serving.trial_files import copy_files, own_files

    output = output.expanduser()
    source = Path(os.path.expanduser(exp or ""))
    # `export NAME -o NAME`, run again, means the experiment and not its earlier bundle.
    is_again = not onnx and source.resolve() == output.resolve() and folders_named(exp or "")
    stamp_before = bundle_stamp(output)

    def outcome() -> str:
        if bundle_stamp(output) != stamp_before:
            return f"{output} holds the new model"
        state = f"{output} keeps its earlier model" if stamp_before else "no model was written"
        return f"{state}. Nothing is lost: run the command again"

    with interruptible(outcome):
        if exp and os.path.exists(current_bundle(source) / NAME) and not (is_again or trial):
            manifest = copy_bundle(source, output, onnx, force)
        else:
            experiment = open_experiment(exp)
            chosen = trial_to_export(experiment, trial) if experiment.trials else None
            if chosen and not onnx and (names := own_files(chosen)):
                copy_files(chosen, names, output, force)
                listed = ", ".join(names[:10]) + f" and {len(names) - 10} more" * (len(names) > 10)
                owner = f"trial {chosen.number} of {experiment.id}"
                return print(printable(f"Wrote the files of {owner} to {output}: {listed}"))
            manifest = export(experiment, output, onnx=onnx, overwrite=force, trial=trial)
    origin = manifest.trial
    model = f"trial {origin.number} of {origin.experiment}" if origin else "the model"
    guide = [name for name in GUIDE if not is_foreign(output / name)]
    lines = [f"Wrote {model} to {output}: {', '.join([NAME, *manifest.files, *guide])}"]
    lines += [f"  {split}: {assignments(scores)}" for split, scores in manifest.scores.items()]
    if problem := manifest.network.get("why_no_onnx"):
        lines.append(f"It has no ONNX file, which trialyard predict needs: {problem}")
        lines.append(f"Use it with: trialyard.load_model({str(output)!r}, model=...)")
    else:
        lines.append(f"Use it with: trialyard predict {shlex.quote(str(output))} INPUT")
    print(*map(printable, lines), sep="\n")
