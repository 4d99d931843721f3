"""Continuing from states whose mix had other weights or fewer datasets."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

from streamshard.datasets.identity import create_changed_mix_error, describe_structure
from streamshard.loader.checkpoint import Checkpoint
from streamshard.loader.position import Position
from streamshard.loader.restore import restore_position
from streamshard.loader.schedule import Schedule
from streamshard.pipeline.state import LayoutSegment, SourceLayout


def restore_changed_mix(checkpoints: Sequence[Checkpoint], schedule: Schedule) -> Position:
    """Return where this rank continues. The schedule's plan must have adopted the datasets of the states."""
    loader_plan = schedule.loader_plan
    sources = loader_plan.plan.get_source_layouts(schedule.create_context(Position(0)))
    structure = describe_structure(loader_plan.template)
    saved_structure = describe_structure(loader_plan.template, only_saved=True)
    extended = [
        replace(
            checkpoint,
            structure=structure if checkpoint.structure == saved_structure else checkpoint.structure,
            segment=_add_sources(checkpoint.segment, sources),
            position=replace(
                checkpoint.position, history=tuple(_add_sources(item, sources) for item in checkpoint.position.history)
            ),
        )
        for checkpoint in checkpoints
    ]
    position = restore_position(extended, schedule)
    if not position.repetition_step or (position.is_finished and not schedule.continues):
        return position
    if position.state is None:
        raise create_changed_mix_error()
    return replace(position, can_replay=False)


def _add_sources(segment: LayoutSegment, sources: Mapping[str, SourceLayout]) -> LayoutSegment:
    """Add the new datasets. They have no counters, so they count as unread however they are partitioned."""
    layout = segment.sources[""].layout
    if layout != sources[""].layout:
        sources = {path: source._replace(layout=layout) for path, source in sources.items()}
    return segment._replace(sources={**sources, **segment.sources})
