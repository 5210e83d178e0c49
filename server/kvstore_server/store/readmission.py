"""What the Store does for the blocks of a failed drive that works again. See flash/tier.py."""

from kvstore_server.cluster.holdings import StoreHoldings
from kvstore_server.erasure.eraser import Eraser
from kvstore_server.erasure.visibility import Visibility
from kvstore_server.eviction.deferred import DeferredPolicy
from kvstore_server.flash.device.drive import Drive
from kvstore_server.flash.side_file import SideFile
from kvstore_server.index import Slots
from kvstore_server.keeping.keeps import Keeps
from kvstore_server.store.write import PutHandler


class Readmission:
    def __init__(
        self,
        holdings: StoreHoldings,
        state_file: SideFile,
        eraser: Eraser,
        visibility: Visibility,
        policy: DeferredPolicy,
        puts: PutHandler,
        keeps: Keeps,
    ) -> None:
        self._holdings, self._state_file, self._eraser = holdings, state_file, eraser
        self._visibility, self._policy, self._puts, self._keeps = visibility, policy, puts, keeps

    async def can_vouch_for(self, drive: Drive) -> bool:
        return not await self._holdings.has_later_ledger(drive)

    async def until_ready(self) -> None:
        await self._state_file.read_returned()  # it may say that the blocks' model is off
        await self._keeps.read_returned()
        await self._eraser.until_no_removal()
        self._puts.commit()  # those puts have been answered, so they come first

    def adopt(self, slots: Slots) -> None:
        self._policy.returned(slots)
        self._puts.note_released(slots)
        self._eraser.note_returned()
        self._visibility.note_returned(slots)
        self._keeps.note_returned()
