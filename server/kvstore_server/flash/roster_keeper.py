"""Keeps deletes and clears true for the drives that are absent or have failed.

Each is first *unsynced*. A sync commits the working drives, lists it in the roster for the other
drives, and saves that roster on the working ones, or else on the host.
"""

import asyncio
import logging

from kvstore.arrays import Digests
from kvstore_server.blocks.selection import Selection
from kvstore_server.flash.absences import Absences
from kvstore_server.flash.device.drive import Drive
from kvstore_server.flash.format.roster import EVERYTHING, Missed, Roster
from kvstore_server.flash.stripe import Stripe
from kvstore_server.siblings import Siblings
from kvstore_server.waiting import Signal

log = logging.getLogger(__name__)

_MAX_UNSYNCED_KEY_BYTES = 4 << 20


class RosterKeeper:
    def __init__(self, stripe: Stripe, siblings: Siblings) -> None:
        self.syncing = asyncio.Lock()
        self.unread: set[Drive] = set()  # they failed at the start, perhaps with a roster unread
        self._stripe, self._drives, self._siblings = stripe, stripe.drives, siblings
        rooms = (d.roster_bytes // 2 - d.files.coding.roster_overhead_bytes for d in self._drives)
        self._roster = Roster(min(rooms, default=0))
        self._absences = Absences()
        self._deleted_keys, self._cleared = bytearray(), Missed()  # these are unsynced
        self._noted = Signal()
        self._being_synced = Missed()  # on its way from those two to the roster
        self._rostered_on_host: set[Drive] = set()  # they were out when every drive was

    def note_deletes(self, digests: Digests) -> None:
        self._deleted_keys += digests.tobytes()
        if len(self._deleted_keys) > _MAX_UNSYNCED_KEY_BYTES:
            self._deleted_keys, self._cleared = bytearray(), EVERYTHING
        self._noted.notify()

    def note_clear(self, selection: Selection) -> None:
        self._cleared |= Missed(clears=(selection.as_request().SerializeToString(),))
        self._noted.notify()

    def absent_drives(self) -> list[str]:
        left_out = self._left_out().items()
        return sorted({name for each, name in left_out if not self._roster.is_forgotten(each)})

    async def forget_drives(self, names: set[str]) -> list[str]:
        """Returns the absent drives of these names."""
        gone = {drive_id: name for drive_id, name in self._left_out().items() if name in names}
        async with self.syncing:
            for drive_id in gone:
                self._roster.forget(drive_id)
            if gone:
                await self.save_roster()
        return sorted(set(gone.values()))

    async def merge(self, drive: Drive, copies: list[bytes]) -> None:
        """Takes in a drive's copies of the roster, and the host's copy for it."""
        merge = self._roster.merge_late if drive in self.unread else self._roster.merge
        for copy in *copies, await asyncio.to_thread(self._absences.read_roster, drive.files):
            merge(copy, drive.files.id)

    async def check_if_stale(self, drive: Drive) -> None:
        known = self._roster.list_ids(applied_too=True)
        if not await asyncio.to_thread(self._absences.all_among, drive.files.id, known):
            self.note_stale(drive)

    def note_stale(self, drive: Drive) -> None:
        log.warning(
            "drive %r may have missed erasures that this node cannot list, so it is emptied",
            str(drive.files.folder),
        )
        self._roster.note_stale(drive.files.id)

    def caught_up(self, drive: Drive) -> None:
        """The drive has dropped what it missed."""
        self._roster.caught_up(drive.files.id, str(drive.files.folder))

    async def write_roster(self, drive: Drive) -> None:
        """To a drive that is not in use yet. It may raise OSError."""
        roster = self._roster.encode()
        await drive.scheduler.run_now(drive.files.write_roster, roster, drive.roster_bytes)

    async def forget_on_host(self, drive: Drive) -> None:
        """Call once the drive has caught up, and has a roster that says so."""
        self._rostered_on_host.discard(drive)
        await asyncio.to_thread(self._absences.forget, drive.files.id)

    async def sync(self) -> None:
        """Commits every drive, and then saves what absent drives have missed."""
        async with self.syncing:
            self._being_synced = missed = self._unsynced()
            self._deleted_keys, self._cleared = bytearray(), Missed()
            await asyncio.gather(*(drive.commit() for drive in self._stripe.healthy))
            # A returning drive may have such blocks that are not in the index yet.
            present = (drive.files.id for drive in self._stripe.healthy if not drive.returning)
            self._being_synced = Missed()
            if self._roster.note(missed, [*present, *self._in_other_shards()]):
                await self.save_roster()
            # With no drive left, the host has the whole roster instead.
            if self._stripe.healthy and self._absences.has_news(ids := self._roster.list_ids()):
                await asyncio.to_thread(self._absences.note, ids)

    def missed_by(self, drive: Drive) -> Missed:
        """Up to this moment."""
        return self._roster.owed(drive.files.id) | self._being_synced | self._unsynced()

    async def save_roster(self) -> None:
        roster = self._roster.encode()
        await asyncio.gather(*(drive.save_roster(roster) for drive in self._stripe.healthy))
        if not self._stripe.healthy:
            await self._begin_rosters_on_host()
        # Each copy stays current until its drive is back, or it would pass for the whole list.
        for drive in self._rostered_on_host:
            await asyncio.to_thread(self._absences.write_roster, drive.files, self._roster.encode())

    async def sync_regularly(self, every_s: float) -> None:
        while True:
            await self._noted.until(lambda: self._deleted_keys or self._cleared)
            await asyncio.sleep(every_s)
            if self._deleted_keys or self._cleared:
                await self.sync()

    def _unsynced(self) -> Missed:
        return Missed(Missed.of_keys(bytes(self._deleted_keys)).deletes, self._cleared.clears)

    async def _begin_rosters_on_host(self) -> None:
        for drive in self._drives:
            if drive.files.id and drive not in self._rostered_on_host:
                self._rostered_on_host.add(drive)
                if drive in self.unread:  # an earlier run's copy is about to be replaced
                    earlier = await asyncio.to_thread(self._absences.read_roster, drive.files)
                    self._roster.merge_late(earlier, drive.files.id)

    def _left_out(self) -> dict[bytes, str]:
        # A drive that failed before its label was read is known only by its folder.
        ours = {drive.files.id or str(drive.files.folder) for drive in self._drives}
        ours |= self._in_other_shards()
        return {
            each: name for each, name in self._roster.names().items() if not {each, name} & ours
        }

    def _in_other_shards(self) -> set[bytes]:
        """Each erasure goes to those shards too, which list it for their own failed drives."""
        theirs = self._siblings.drives
        return {each for each, name in self._roster.names().items() if {each.hex(), name} & theirs}
