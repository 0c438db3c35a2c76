"""From settings, or the record of an earlier run, to each cell's summary."""

import uuid
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, chdir, contextmanager
from pathlib import Path
from typing import TYPE_CHECKING

from robench import progress
from robench.errors import UsageError
from robench.grid.parts import Order, Part, Work
from robench.grid.settings import Settings
from robench.grid.store import Manifest, Store, Summary, read_manifest
from robench.grid.tally import Tally
from robench.launch.devices import Device, Workers, find_devices
from robench.startup import importing

if TYPE_CHECKING:
    from robench.grid.plan import Cell, Job


@contextmanager
def settled(given: Settings, replay: Path | None) -> Iterator[tuple[Settings, list[Device], Manifest | None]]:
    """The settings with the type of device that will do the work. A replay goes on in its run's folder."""
    for first, second in (("slurm", "devices"), ("slurm", "shard"), ("devices", "device")):
        if getattr(given, first) and getattr(given, second):
            raise UsageError(f"Give --{first} or --{second}, not both.")
    if given.model_fields_set & {"sbatch", "array"} and "slurm" not in given.model_fields_set:
        raise UsageError("--sbatch and --array need --slurm.")
    devices = find_devices(given.devices) if given.devices else []
    if devices:
        given = given.model_copy(update={"device": devices[0].type})
    if given.slurm:
        from robench.launch.slurm import cluster_device

        given = given.model_copy(update={"device": cluster_device(given)})
    manifest = read_manifest(replay) if replay else None
    with ExitStack() as stack:
        if manifest and Path(manifest["folder"]).is_dir():
            paths = {"out": given.out.absolute(), "plugin": [file.absolute() for file in given.plugin]}
            paths |= {"data_root": given.data_root.absolute()} if given.data_root else {}
            given = given.model_copy(update=paths)
            stack.enter_context(chdir(manifest["folder"]))
        yield given, devices, manifest


def planned(given: Settings, manifest: Manifest | None) -> tuple[list["Job"], list["Cell"]]:
    with importing():
        from robench.grid.manifest import jobs_of
        from robench.grid.plan import plan

    jobs = jobs_of(manifest, given) if manifest else plan(given)
    return jobs, [cell for job in jobs for cell in job.cells()]


def part_of(settings: Settings) -> Part:
    number, count = settings.shard or (1, 1)
    return Part((number - 1) % count, count)


def run(given: Settings, replay: Path | None) -> tuple[Store, list[Summary]]:
    """The summaries in the grid's order. A part of a grid has only those of the cells that it concluded."""
    with settled(given, replay) as (given, devices, manifest), Workers(devices) as workers:
        jobs, cells = planned(given, manifest)
        from robench.grid.publisher import Publisher
        from robench.grid.runner import Runner

        order, store = _record(jobs, cells, given), Store(given.out)
        work = order.part.portions(cells)
        samples = {place: sum(len(cells[place].portions[number]) for number in work[place]) for place in work}
        with progress.Bar("samples", sum(samples.values())) as bar:
            tally, loss = Tally(samples, bar), ""
            publisher = Publisher(cells, order, tally)
            if given.slurm:
                from robench.launch.slurm import submit

                loss = submit(cells, order, lambda: publisher.follow(_open(work, tally)))
            elif devices:
                loss = workers.carry_out(order, tally)
            else:
                Runner(cells, order, tally).run()
            if given.slurm or devices:
                publisher.follow(_open(work, tally), quietly=bool(devices))
            if loss:
                publisher.lost(_open(work, tally), loss)
    if left := len(cells) - len(tally.summaries):
        progress.say(f"{left} of the {len(cells)} cells are left to the other parts. See: robench status {given.out}")
    return store, [tally.summaries[place] for place in sorted(tally.summaries)]


def _record(jobs: Sequence["Job"], cells: Sequence["Cell"], given: Settings) -> Order:
    from robench.grid.data import check_quickly
    from robench.grid.manifest import manifest_of
    from robench.grid.request import remember_plugins

    store = Store(given.out)
    store.check_writable()
    remember_plugins(jobs[0].settings.plugin)
    check_quickly(data for job in jobs for data in (*job.data, job.train_data) if data)
    name, manifest = manifest_of(jobs, cells)
    store.put_manifest(name, manifest)
    return Order([job.settings for job in jobs], given.out, name, uuid.uuid4().hex, part_of(given))


def _open(work: Work, tally: Tally) -> list[int]:
    return [place for place in work if place not in tally.summaries]
