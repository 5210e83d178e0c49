from google.protobuf.internal import containers as _containers
from google.protobuf import descriptor as _descriptor
from google.protobuf import message as _message
from collections.abc import Iterable as _Iterable, Mapping as _Mapping
from typing import ClassVar as _ClassVar, Optional as _Optional, Union as _Union

DESCRIPTOR: _descriptor.FileDescriptor

class HelloRequest(_message.Message):
    __slots__ = ("protocol", "client_id", "run_id", "token", "record_secret", "remaps", "matches", "traced")
    PROTOCOL_FIELD_NUMBER: _ClassVar[int]
    CLIENT_ID_FIELD_NUMBER: _ClassVar[int]
    RUN_ID_FIELD_NUMBER: _ClassVar[int]
    TOKEN_FIELD_NUMBER: _ClassVar[int]
    RECORD_SECRET_FIELD_NUMBER: _ClassVar[int]
    REMAPS_FIELD_NUMBER: _ClassVar[int]
    MATCHES_FIELD_NUMBER: _ClassVar[int]
    TRACED_FIELD_NUMBER: _ClassVar[int]
    protocol: int
    client_id: bytes
    run_id: bytes
    token: str
    record_secret: bytes
    remaps: bool
    matches: _containers.RepeatedCompositeFieldContainer[MatchCounts]
    traced: bytes
    def __init__(self, protocol: _Optional[int] = ..., client_id: _Optional[bytes] = ..., run_id: _Optional[bytes] = ..., token: _Optional[str] = ..., record_secret: _Optional[bytes] = ..., remaps: bool = ..., matches: _Optional[_Iterable[_Union[MatchCounts, _Mapping]]] = ..., traced: _Optional[bytes] = ...) -> None: ...

class MatchCounts(_message.Message):
    __slots__ = ("model", "matched_blocks", "unmatched_blocks")
    MODEL_FIELD_NUMBER: _ClassVar[int]
    MATCHED_BLOCKS_FIELD_NUMBER: _ClassVar[int]
    UNMATCHED_BLOCKS_FIELD_NUMBER: _ClassVar[int]
    model: str
    matched_blocks: int
    unmatched_blocks: int
    def __init__(self, model: _Optional[str] = ..., matched_blocks: _Optional[int] = ..., unmatched_blocks: _Optional[int] = ...) -> None: ...

class HelloReply(_message.Message):
    __slots__ = ("protocol", "run_id", "tcp_port", "shm_socket", "shm_place", "reads_in_place", "put_bytes", "max_block_bytes", "node_id", "weight", "draining", "data_host", "clock", "host_id", "record_secret", "shard_weights", "takes_descriptions", "modes", "ram_only", "synced_runs", "ledger_id", "record_digest", "owed", "unconfirmed", "drive_epochs", "survey_is_due", "has_keeps", "small")
    class OwedEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: bytes
        def __init__(self, key: _Optional[str] = ..., value: _Optional[bytes] = ...) -> None: ...
    PROTOCOL_FIELD_NUMBER: _ClassVar[int]
    RUN_ID_FIELD_NUMBER: _ClassVar[int]
    TCP_PORT_FIELD_NUMBER: _ClassVar[int]
    SHM_SOCKET_FIELD_NUMBER: _ClassVar[int]
    SHM_PLACE_FIELD_NUMBER: _ClassVar[int]
    READS_IN_PLACE_FIELD_NUMBER: _ClassVar[int]
    PUT_BYTES_FIELD_NUMBER: _ClassVar[int]
    MAX_BLOCK_BYTES_FIELD_NUMBER: _ClassVar[int]
    NODE_ID_FIELD_NUMBER: _ClassVar[int]
    WEIGHT_FIELD_NUMBER: _ClassVar[int]
    DRAINING_FIELD_NUMBER: _ClassVar[int]
    DATA_HOST_FIELD_NUMBER: _ClassVar[int]
    CLOCK_FIELD_NUMBER: _ClassVar[int]
    HOST_ID_FIELD_NUMBER: _ClassVar[int]
    RECORD_SECRET_FIELD_NUMBER: _ClassVar[int]
    SHARD_WEIGHTS_FIELD_NUMBER: _ClassVar[int]
    TAKES_DESCRIPTIONS_FIELD_NUMBER: _ClassVar[int]
    MODES_FIELD_NUMBER: _ClassVar[int]
    RAM_ONLY_FIELD_NUMBER: _ClassVar[int]
    SYNCED_RUNS_FIELD_NUMBER: _ClassVar[int]
    LEDGER_ID_FIELD_NUMBER: _ClassVar[int]
    RECORD_DIGEST_FIELD_NUMBER: _ClassVar[int]
    OWED_FIELD_NUMBER: _ClassVar[int]
    UNCONFIRMED_FIELD_NUMBER: _ClassVar[int]
    DRIVE_EPOCHS_FIELD_NUMBER: _ClassVar[int]
    SURVEY_IS_DUE_FIELD_NUMBER: _ClassVar[int]
    HAS_KEEPS_FIELD_NUMBER: _ClassVar[int]
    SMALL_FIELD_NUMBER: _ClassVar[int]
    protocol: int
    run_id: bytes
    tcp_port: int
    shm_socket: str
    shm_place: str
    reads_in_place: bool
    put_bytes: int
    max_block_bytes: int
    node_id: str
    weight: int
    draining: bool
    data_host: str
    clock: float
    host_id: str
    record_secret: bytes
    shard_weights: _containers.RepeatedScalarFieldContainer[int]
    takes_descriptions: bool
    modes: bytes
    ram_only: bool
    synced_runs: _containers.RepeatedScalarFieldContainer[bytes]
    ledger_id: bytes
    record_digest: bytes
    owed: _containers.ScalarMap[str, bytes]
    unconfirmed: bool
    drive_epochs: _containers.RepeatedScalarFieldContainer[bytes]
    survey_is_due: bool
    has_keeps: bool
    small: bool
    def __init__(self, protocol: _Optional[int] = ..., run_id: _Optional[bytes] = ..., tcp_port: _Optional[int] = ..., shm_socket: _Optional[str] = ..., shm_place: _Optional[str] = ..., reads_in_place: bool = ..., put_bytes: _Optional[int] = ..., max_block_bytes: _Optional[int] = ..., node_id: _Optional[str] = ..., weight: _Optional[int] = ..., draining: bool = ..., data_host: _Optional[str] = ..., clock: _Optional[float] = ..., host_id: _Optional[str] = ..., record_secret: _Optional[bytes] = ..., shard_weights: _Optional[_Iterable[int]] = ..., takes_descriptions: bool = ..., modes: _Optional[bytes] = ..., ram_only: bool = ..., synced_runs: _Optional[_Iterable[bytes]] = ..., ledger_id: _Optional[bytes] = ..., record_digest: _Optional[bytes] = ..., owed: _Optional[_Mapping[str, bytes]] = ..., unconfirmed: bool = ..., drive_epochs: _Optional[_Iterable[bytes]] = ..., survey_is_due: bool = ..., has_keeps: bool = ..., small: bool = ...) -> None: ...

class KeysRequest(_message.Message):
    __slots__ = ("keys", "model")
    KEYS_FIELD_NUMBER: _ClassVar[int]
    MODEL_FIELD_NUMBER: _ClassVar[int]
    keys: bytes
    model: str
    def __init__(self, keys: _Optional[bytes] = ..., model: _Optional[str] = ...) -> None: ...

class MatchReply(_message.Message):
    __slots__ = ("count", "tip")
    COUNT_FIELD_NUMBER: _ClassVar[int]
    TIP_FIELD_NUMBER: _ClassVar[int]
    count: int
    tip: bool
    def __init__(self, count: _Optional[int] = ..., tip: bool = ...) -> None: ...

class EstimateReply(_message.Message):
    __slots__ = ("count", "bytes", "seconds")
    COUNT_FIELD_NUMBER: _ClassVar[int]
    BYTES_FIELD_NUMBER: _ClassVar[int]
    SECONDS_FIELD_NUMBER: _ClassVar[int]
    count: int
    bytes: int
    seconds: float
    def __init__(self, count: _Optional[int] = ..., bytes: _Optional[int] = ..., seconds: _Optional[float] = ...) -> None: ...

class OfferRequest(_message.Message):
    __slots__ = ("keys", "first_lineage", "continuing", "copy", "mixed", "model")
    KEYS_FIELD_NUMBER: _ClassVar[int]
    FIRST_LINEAGE_FIELD_NUMBER: _ClassVar[int]
    CONTINUING_FIELD_NUMBER: _ClassVar[int]
    COPY_FIELD_NUMBER: _ClassVar[int]
    MIXED_FIELD_NUMBER: _ClassVar[int]
    MODEL_FIELD_NUMBER: _ClassVar[int]
    keys: bytes
    first_lineage: bytes
    continuing: bool
    copy: bool
    mixed: bool
    model: str
    def __init__(self, keys: _Optional[bytes] = ..., first_lineage: _Optional[bytes] = ..., continuing: bool = ..., copy: bool = ..., mixed: bool = ..., model: _Optional[str] = ...) -> None: ...

class OfferReply(_message.Message):
    __slots__ = ("mask", "retry_ms", "mode", "clock")
    MASK_FIELD_NUMBER: _ClassVar[int]
    RETRY_MS_FIELD_NUMBER: _ClassVar[int]
    MODE_FIELD_NUMBER: _ClassVar[int]
    CLOCK_FIELD_NUMBER: _ClassVar[int]
    mask: bytes
    retry_ms: int
    mode: str
    clock: float
    def __init__(self, mask: _Optional[bytes] = ..., retry_ms: _Optional[int] = ..., mode: _Optional[str] = ..., clock: _Optional[float] = ...) -> None: ...

class MaskReply(_message.Message):
    __slots__ = ("mask",)
    MASK_FIELD_NUMBER: _ClassVar[int]
    mask: bytes
    def __init__(self, mask: _Optional[bytes] = ...) -> None: ...

class PutRequest(_message.Message):
    __slots__ = ("keys", "sizes", "lineage", "checksums", "timeout_ms", "copy", "admitted", "continuing", "model", "offered_at", "writer", "origins", "names", "born", "cache", "caches", "in_place", "data")
    KEYS_FIELD_NUMBER: _ClassVar[int]
    SIZES_FIELD_NUMBER: _ClassVar[int]
    LINEAGE_FIELD_NUMBER: _ClassVar[int]
    CHECKSUMS_FIELD_NUMBER: _ClassVar[int]
    TIMEOUT_MS_FIELD_NUMBER: _ClassVar[int]
    COPY_FIELD_NUMBER: _ClassVar[int]
    ADMITTED_FIELD_NUMBER: _ClassVar[int]
    CONTINUING_FIELD_NUMBER: _ClassVar[int]
    MODEL_FIELD_NUMBER: _ClassVar[int]
    OFFERED_AT_FIELD_NUMBER: _ClassVar[int]
    WRITER_FIELD_NUMBER: _ClassVar[int]
    ORIGINS_FIELD_NUMBER: _ClassVar[int]
    NAMES_FIELD_NUMBER: _ClassVar[int]
    BORN_FIELD_NUMBER: _ClassVar[int]
    CACHE_FIELD_NUMBER: _ClassVar[int]
    CACHES_FIELD_NUMBER: _ClassVar[int]
    IN_PLACE_FIELD_NUMBER: _ClassVar[int]
    DATA_FIELD_NUMBER: _ClassVar[int]
    keys: bytes
    sizes: bytes
    lineage: bytes
    checksums: bytes
    timeout_ms: int
    copy: bool
    admitted: bool
    continuing: bool
    model: str
    offered_at: float
    writer: str
    origins: bytes
    names: _containers.RepeatedScalarFieldContainer[str]
    born: bytes
    cache: int
    caches: bytes
    in_place: bool
    data: bytes
    def __init__(self, keys: _Optional[bytes] = ..., sizes: _Optional[bytes] = ..., lineage: _Optional[bytes] = ..., checksums: _Optional[bytes] = ..., timeout_ms: _Optional[int] = ..., copy: bool = ..., admitted: bool = ..., continuing: bool = ..., model: _Optional[str] = ..., offered_at: _Optional[float] = ..., writer: _Optional[str] = ..., origins: _Optional[bytes] = ..., names: _Optional[_Iterable[str]] = ..., born: _Optional[bytes] = ..., cache: _Optional[int] = ..., caches: _Optional[bytes] = ..., in_place: bool = ..., data: _Optional[bytes] = ...) -> None: ...

class PutReply(_message.Message):
    __slots__ = ("mask", "before_parent", "retry_ms", "mode", "clock", "overtaken")
    MASK_FIELD_NUMBER: _ClassVar[int]
    BEFORE_PARENT_FIELD_NUMBER: _ClassVar[int]
    RETRY_MS_FIELD_NUMBER: _ClassVar[int]
    MODE_FIELD_NUMBER: _ClassVar[int]
    CLOCK_FIELD_NUMBER: _ClassVar[int]
    OVERTAKEN_FIELD_NUMBER: _ClassVar[int]
    mask: bytes
    before_parent: bool
    retry_ms: int
    mode: str
    clock: float
    overtaken: bool
    def __init__(self, mask: _Optional[bytes] = ..., before_parent: bool = ..., retry_ms: _Optional[int] = ..., mode: _Optional[str] = ..., clock: _Optional[float] = ..., overtaken: bool = ...) -> None: ...

class GetRequest(_message.Message):
    __slots__ = ("keys", "sizes", "timeout_ms", "borrow", "earlier_keys", "verifies", "tentative", "model")
    KEYS_FIELD_NUMBER: _ClassVar[int]
    SIZES_FIELD_NUMBER: _ClassVar[int]
    TIMEOUT_MS_FIELD_NUMBER: _ClassVar[int]
    BORROW_FIELD_NUMBER: _ClassVar[int]
    EARLIER_KEYS_FIELD_NUMBER: _ClassVar[int]
    VERIFIES_FIELD_NUMBER: _ClassVar[int]
    TENTATIVE_FIELD_NUMBER: _ClassVar[int]
    MODEL_FIELD_NUMBER: _ClassVar[int]
    keys: bytes
    sizes: bytes
    timeout_ms: int
    borrow: bool
    earlier_keys: bytes
    verifies: bool
    tentative: bool
    model: str
    def __init__(self, keys: _Optional[bytes] = ..., sizes: _Optional[bytes] = ..., timeout_ms: _Optional[int] = ..., borrow: bool = ..., earlier_keys: _Optional[bytes] = ..., verifies: bool = ..., tentative: bool = ..., model: _Optional[str] = ...) -> None: ...

class GetReply(_message.Message):
    __slots__ = ("positions", "sizes", "checksums", "last", "wrong_sizes", "offsets", "lent", "acknowledge", "cut", "report_progress", "data")
    POSITIONS_FIELD_NUMBER: _ClassVar[int]
    SIZES_FIELD_NUMBER: _ClassVar[int]
    CHECKSUMS_FIELD_NUMBER: _ClassVar[int]
    LAST_FIELD_NUMBER: _ClassVar[int]
    WRONG_SIZES_FIELD_NUMBER: _ClassVar[int]
    OFFSETS_FIELD_NUMBER: _ClassVar[int]
    LENT_FIELD_NUMBER: _ClassVar[int]
    ACKNOWLEDGE_FIELD_NUMBER: _ClassVar[int]
    CUT_FIELD_NUMBER: _ClassVar[int]
    REPORT_PROGRESS_FIELD_NUMBER: _ClassVar[int]
    DATA_FIELD_NUMBER: _ClassVar[int]
    positions: bytes
    sizes: bytes
    checksums: bytes
    last: bool
    wrong_sizes: int
    offsets: bytes
    lent: bool
    acknowledge: bool
    cut: int
    report_progress: bool
    data: bytes
    def __init__(self, positions: _Optional[bytes] = ..., sizes: _Optional[bytes] = ..., checksums: _Optional[bytes] = ..., last: bool = ..., wrong_sizes: _Optional[int] = ..., offsets: _Optional[bytes] = ..., lent: bool = ..., acknowledge: bool = ..., cut: _Optional[int] = ..., report_progress: bool = ..., data: _Optional[bytes] = ...) -> None: ...

class GetSmallRequest(_message.Message):
    __slots__ = ("key", "size", "model")
    KEY_FIELD_NUMBER: _ClassVar[int]
    SIZE_FIELD_NUMBER: _ClassVar[int]
    MODEL_FIELD_NUMBER: _ClassVar[int]
    key: bytes
    size: int
    model: str
    def __init__(self, key: _Optional[bytes] = ..., size: _Optional[int] = ..., model: _Optional[str] = ...) -> None: ...

class GetSmallReply(_message.Message):
    __slots__ = ("data", "checksum", "absent")
    DATA_FIELD_NUMBER: _ClassVar[int]
    CHECKSUM_FIELD_NUMBER: _ClassVar[int]
    ABSENT_FIELD_NUMBER: _ClassVar[int]
    data: bytes
    checksum: int
    absent: bool
    def __init__(self, data: _Optional[bytes] = ..., checksum: _Optional[int] = ..., absent: bool = ...) -> None: ...

class DeleteRequest(_message.Message):
    __slots__ = ("keys", "corrupt", "erasure_id")
    KEYS_FIELD_NUMBER: _ClassVar[int]
    CORRUPT_FIELD_NUMBER: _ClassVar[int]
    ERASURE_ID_FIELD_NUMBER: _ClassVar[int]
    keys: bytes
    corrupt: bool
    erasure_id: bytes
    def __init__(self, keys: _Optional[bytes] = ..., corrupt: bool = ..., erasure_id: _Optional[bytes] = ...) -> None: ...

class PinRequest(_message.Message):
    __slots__ = ("keys", "seconds", "client_id")
    KEYS_FIELD_NUMBER: _ClassVar[int]
    SECONDS_FIELD_NUMBER: _ClassVar[int]
    CLIENT_ID_FIELD_NUMBER: _ClassVar[int]
    keys: bytes
    seconds: float
    client_id: bytes
    def __init__(self, keys: _Optional[bytes] = ..., seconds: _Optional[float] = ..., client_id: _Optional[bytes] = ...) -> None: ...

class FlushRequest(_message.Message):
    __slots__ = ("timeout_ms", "deletes_only")
    TIMEOUT_MS_FIELD_NUMBER: _ClassVar[int]
    DELETES_ONLY_FIELD_NUMBER: _ClassVar[int]
    timeout_ms: int
    deletes_only: bool
    def __init__(self, timeout_ms: _Optional[int] = ..., deletes_only: bool = ...) -> None: ...

class FlushReply(_message.Message):
    __slots__ = ("synced", "record_digest")
    SYNCED_FIELD_NUMBER: _ClassVar[int]
    RECORD_DIGEST_FIELD_NUMBER: _ClassVar[int]
    synced: bool
    record_digest: bytes
    def __init__(self, synced: bool = ..., record_digest: _Optional[bytes] = ...) -> None: ...

class LocateRequest(_message.Message):
    __slots__ = ("keys", "owned", "spare", "origins", "offered", "model", "share", "continuing", "no_checksums")
    KEYS_FIELD_NUMBER: _ClassVar[int]
    OWNED_FIELD_NUMBER: _ClassVar[int]
    SPARE_FIELD_NUMBER: _ClassVar[int]
    ORIGINS_FIELD_NUMBER: _ClassVar[int]
    OFFERED_FIELD_NUMBER: _ClassVar[int]
    MODEL_FIELD_NUMBER: _ClassVar[int]
    SHARE_FIELD_NUMBER: _ClassVar[int]
    CONTINUING_FIELD_NUMBER: _ClassVar[int]
    NO_CHECKSUMS_FIELD_NUMBER: _ClassVar[int]
    keys: bytes
    owned: bytes
    spare: bytes
    origins: bool
    offered: bytes
    model: str
    share: bool
    continuing: bool
    no_checksums: bool
    def __init__(self, keys: _Optional[bytes] = ..., owned: _Optional[bytes] = ..., spare: _Optional[bytes] = ..., origins: bool = ..., offered: _Optional[bytes] = ..., model: _Optional[str] = ..., share: bool = ..., continuing: bool = ..., no_checksums: bool = ...) -> None: ...

class LocateReply(_message.Message):
    __slots__ = ("mask", "checksums", "tips", "origins", "names", "caches", "clock", "short_of_headroom", "born", "traced_at", "small")
    MASK_FIELD_NUMBER: _ClassVar[int]
    CHECKSUMS_FIELD_NUMBER: _ClassVar[int]
    TIPS_FIELD_NUMBER: _ClassVar[int]
    ORIGINS_FIELD_NUMBER: _ClassVar[int]
    NAMES_FIELD_NUMBER: _ClassVar[int]
    CACHES_FIELD_NUMBER: _ClassVar[int]
    CLOCK_FIELD_NUMBER: _ClassVar[int]
    SHORT_OF_HEADROOM_FIELD_NUMBER: _ClassVar[int]
    BORN_FIELD_NUMBER: _ClassVar[int]
    TRACED_AT_FIELD_NUMBER: _ClassVar[int]
    SMALL_FIELD_NUMBER: _ClassVar[int]
    mask: bytes
    checksums: bytes
    tips: bytes
    origins: bytes
    names: _containers.RepeatedScalarFieldContainer[str]
    caches: bytes
    clock: float
    short_of_headroom: bool
    born: bytes
    traced_at: float
    small: bool
    def __init__(self, mask: _Optional[bytes] = ..., checksums: _Optional[bytes] = ..., tips: _Optional[bytes] = ..., origins: _Optional[bytes] = ..., names: _Optional[_Iterable[str]] = ..., caches: _Optional[bytes] = ..., clock: _Optional[float] = ..., short_of_headroom: bool = ..., born: _Optional[bytes] = ..., traced_at: _Optional[float] = ..., small: bool = ...) -> None: ...

class ScanRequest(_message.Message):
    __slots__ = ("cursor", "clear")
    CURSOR_FIELD_NUMBER: _ClassVar[int]
    CLEAR_FIELD_NUMBER: _ClassVar[int]
    cursor: int
    clear: ClearRequest
    def __init__(self, cursor: _Optional[int] = ..., clear: _Optional[_Union[ClearRequest, _Mapping]] = ...) -> None: ...

class ScanReply(_message.Message):
    __slots__ = ("keys", "sizes", "lineage", "cursor", "selected", "writers", "names")
    KEYS_FIELD_NUMBER: _ClassVar[int]
    SIZES_FIELD_NUMBER: _ClassVar[int]
    LINEAGE_FIELD_NUMBER: _ClassVar[int]
    CURSOR_FIELD_NUMBER: _ClassVar[int]
    SELECTED_FIELD_NUMBER: _ClassVar[int]
    WRITERS_FIELD_NUMBER: _ClassVar[int]
    NAMES_FIELD_NUMBER: _ClassVar[int]
    keys: bytes
    sizes: bytes
    lineage: bytes
    cursor: int
    selected: bytes
    writers: bytes
    names: _containers.RepeatedScalarFieldContainer[str]
    def __init__(self, keys: _Optional[bytes] = ..., sizes: _Optional[bytes] = ..., lineage: _Optional[bytes] = ..., cursor: _Optional[int] = ..., selected: _Optional[bytes] = ..., writers: _Optional[bytes] = ..., names: _Optional[_Iterable[str]] = ...) -> None: ...

class DrainRequest(_message.Message):
    __slots__ = ("draining",)
    DRAINING_FIELD_NUMBER: _ClassVar[int]
    draining: bool
    def __init__(self, draining: bool = ...) -> None: ...

class ClusterRecord(_message.Message):
    __slots__ = ("members", "replicas", "replicas_version")
    MEMBERS_FIELD_NUMBER: _ClassVar[int]
    REPLICAS_FIELD_NUMBER: _ClassVar[int]
    REPLICAS_VERSION_FIELD_NUMBER: _ClassVar[int]
    members: _containers.RepeatedCompositeFieldContainer[ClusterMember]
    replicas: int
    replicas_version: int
    def __init__(self, members: _Optional[_Iterable[_Union[ClusterMember, _Mapping]]] = ..., replicas: _Optional[int] = ..., replicas_version: _Optional[int] = ...) -> None: ...

class ClusterMember(_message.Message):
    __slots__ = ("node_id", "version", "address", "run_id", "ledger_id", "near", "left", "drive_epoch")
    NODE_ID_FIELD_NUMBER: _ClassVar[int]
    VERSION_FIELD_NUMBER: _ClassVar[int]
    ADDRESS_FIELD_NUMBER: _ClassVar[int]
    RUN_ID_FIELD_NUMBER: _ClassVar[int]
    LEDGER_ID_FIELD_NUMBER: _ClassVar[int]
    NEAR_FIELD_NUMBER: _ClassVar[int]
    LEFT_FIELD_NUMBER: _ClassVar[int]
    DRIVE_EPOCH_FIELD_NUMBER: _ClassVar[int]
    node_id: str
    version: int
    address: str
    run_id: bytes
    ledger_id: bytes
    near: bool
    left: bool
    drive_epoch: bytes
    def __init__(self, node_id: _Optional[str] = ..., version: _Optional[int] = ..., address: _Optional[str] = ..., run_id: _Optional[bytes] = ..., ledger_id: _Optional[bytes] = ..., near: bool = ..., left: bool = ..., drive_epoch: _Optional[bytes] = ...) -> None: ...

class SignedModes(_message.Message):
    __slots__ = ("settings", "proofs")
    SETTINGS_FIELD_NUMBER: _ClassVar[int]
    PROOFS_FIELD_NUMBER: _ClassVar[int]
    settings: bytes
    proofs: _containers.RepeatedScalarFieldContainer[bytes]
    def __init__(self, settings: _Optional[bytes] = ..., proofs: _Optional[_Iterable[bytes]] = ...) -> None: ...

class SyncRequest(_message.Message):
    __slots__ = ("record", "modes", "witnesses", "run_id", "survey")
    RECORD_FIELD_NUMBER: _ClassVar[int]
    MODES_FIELD_NUMBER: _ClassVar[int]
    WITNESSES_FIELD_NUMBER: _ClassVar[int]
    RUN_ID_FIELD_NUMBER: _ClassVar[int]
    SURVEY_FIELD_NUMBER: _ClassVar[int]
    record: ClusterRecord
    modes: _containers.RepeatedCompositeFieldContainer[SignedModes]
    witnesses: _containers.RepeatedCompositeFieldContainer[ClusterMember]
    run_id: bytes
    survey: Survey
    def __init__(self, record: _Optional[_Union[ClusterRecord, _Mapping]] = ..., modes: _Optional[_Iterable[_Union[SignedModes, _Mapping]]] = ..., witnesses: _Optional[_Iterable[_Union[ClusterMember, _Mapping]]] = ..., run_id: _Optional[bytes] = ..., survey: _Optional[_Union[Survey, _Mapping]] = ...) -> None: ...

class SampleRequest(_message.Message):
    __slots__ = ()
    def __init__(self) -> None: ...

class SampleReply(_message.Message):
    __slots__ = ("fingerprints", "highest")
    FINGERPRINTS_FIELD_NUMBER: _ClassVar[int]
    HIGHEST_FIELD_NUMBER: _ClassVar[int]
    fingerprints: bytes
    highest: int
    def __init__(self, fingerprints: _Optional[bytes] = ..., highest: _Optional[int] = ...) -> None: ...

class Survey(_message.Message):
    __slots__ = ("blocks", "short_blocks", "age_s")
    BLOCKS_FIELD_NUMBER: _ClassVar[int]
    SHORT_BLOCKS_FIELD_NUMBER: _ClassVar[int]
    AGE_S_FIELD_NUMBER: _ClassVar[int]
    blocks: int
    short_blocks: int
    age_s: float
    def __init__(self, blocks: _Optional[int] = ..., short_blocks: _Optional[int] = ..., age_s: _Optional[float] = ...) -> None: ...

class SyncReply(_message.Message):
    __slots__ = ("record", "modes", "hello")
    RECORD_FIELD_NUMBER: _ClassVar[int]
    MODES_FIELD_NUMBER: _ClassVar[int]
    HELLO_FIELD_NUMBER: _ClassVar[int]
    record: ClusterRecord
    modes: SignedModes
    hello: HelloReply
    def __init__(self, record: _Optional[_Union[ClusterRecord, _Mapping]] = ..., modes: _Optional[_Union[SignedModes, _Mapping]] = ..., hello: _Optional[_Union[HelloReply, _Mapping]] = ...) -> None: ...

class Hint(_message.Message):
    __slots__ = ("erasure_id", "keys", "clear", "node_ids")
    ERASURE_ID_FIELD_NUMBER: _ClassVar[int]
    KEYS_FIELD_NUMBER: _ClassVar[int]
    CLEAR_FIELD_NUMBER: _ClassVar[int]
    NODE_IDS_FIELD_NUMBER: _ClassVar[int]
    erasure_id: bytes
    keys: bytes
    clear: ClearRequest
    node_ids: _containers.RepeatedScalarFieldContainer[str]
    def __init__(self, erasure_id: _Optional[bytes] = ..., keys: _Optional[bytes] = ..., clear: _Optional[_Union[ClearRequest, _Mapping]] = ..., node_ids: _Optional[_Iterable[str]] = ...) -> None: ...

class HintsRequest(_message.Message):
    __slots__ = ("keep", "node_id", "done", "cursor")
    KEEP_FIELD_NUMBER: _ClassVar[int]
    NODE_ID_FIELD_NUMBER: _ClassVar[int]
    DONE_FIELD_NUMBER: _ClassVar[int]
    CURSOR_FIELD_NUMBER: _ClassVar[int]
    keep: _containers.RepeatedCompositeFieldContainer[Hint]
    node_id: str
    done: _containers.RepeatedScalarFieldContainer[bytes]
    cursor: int
    def __init__(self, keep: _Optional[_Iterable[_Union[Hint, _Mapping]]] = ..., node_id: _Optional[str] = ..., done: _Optional[_Iterable[bytes]] = ..., cursor: _Optional[int] = ...) -> None: ...

class HintsReply(_message.Message):
    __slots__ = ("hints", "cursor")
    HINTS_FIELD_NUMBER: _ClassVar[int]
    CURSOR_FIELD_NUMBER: _ClassVar[int]
    hints: _containers.RepeatedCompositeFieldContainer[Hint]
    cursor: int
    def __init__(self, hints: _Optional[_Iterable[_Union[Hint, _Mapping]]] = ..., cursor: _Optional[int] = ...) -> None: ...

class ApplyRequest(_message.Message):
    __slots__ = ("hints", "timeout_ms")
    HINTS_FIELD_NUMBER: _ClassVar[int]
    TIMEOUT_MS_FIELD_NUMBER: _ClassVar[int]
    hints: _containers.RepeatedCompositeFieldContainer[Hint]
    timeout_ms: int
    def __init__(self, hints: _Optional[_Iterable[_Union[Hint, _Mapping]]] = ..., timeout_ms: _Optional[int] = ...) -> None: ...

class ApplyReply(_message.Message):
    __slots__ = ("done",)
    DONE_FIELD_NUMBER: _ClassVar[int]
    done: _containers.RepeatedScalarFieldContainer[bytes]
    def __init__(self, done: _Optional[_Iterable[bytes]] = ...) -> None: ...

class ClearRequest(_message.Message):
    __slots__ = ("models", "salts", "writers", "everything", "dry_run", "timeout_ms", "erasure_id", "followers", "absent_followers")
    MODELS_FIELD_NUMBER: _ClassVar[int]
    SALTS_FIELD_NUMBER: _ClassVar[int]
    WRITERS_FIELD_NUMBER: _ClassVar[int]
    EVERYTHING_FIELD_NUMBER: _ClassVar[int]
    DRY_RUN_FIELD_NUMBER: _ClassVar[int]
    TIMEOUT_MS_FIELD_NUMBER: _ClassVar[int]
    ERASURE_ID_FIELD_NUMBER: _ClassVar[int]
    FOLLOWERS_FIELD_NUMBER: _ClassVar[int]
    ABSENT_FOLLOWERS_FIELD_NUMBER: _ClassVar[int]
    models: _containers.RepeatedScalarFieldContainer[int]
    salts: _containers.RepeatedScalarFieldContainer[int]
    writers: _containers.RepeatedScalarFieldContainer[int]
    everything: bool
    dry_run: bool
    timeout_ms: int
    erasure_id: bytes
    followers: bool
    absent_followers: bool
    def __init__(self, models: _Optional[_Iterable[int]] = ..., salts: _Optional[_Iterable[int]] = ..., writers: _Optional[_Iterable[int]] = ..., everything: bool = ..., dry_run: bool = ..., timeout_ms: _Optional[int] = ..., erasure_id: _Optional[bytes] = ..., followers: bool = ..., absent_followers: bool = ...) -> None: ...

class ClearReply(_message.Message):
    __slots__ = ("blocks", "bytes", "sources", "erased", "held_blocks", "failed_drives", "opaque_models", "unused_folders", "absent_drives")
    BLOCKS_FIELD_NUMBER: _ClassVar[int]
    BYTES_FIELD_NUMBER: _ClassVar[int]
    SOURCES_FIELD_NUMBER: _ClassVar[int]
    ERASED_FIELD_NUMBER: _ClassVar[int]
    HELD_BLOCKS_FIELD_NUMBER: _ClassVar[int]
    FAILED_DRIVES_FIELD_NUMBER: _ClassVar[int]
    OPAQUE_MODELS_FIELD_NUMBER: _ClassVar[int]
    UNUSED_FOLDERS_FIELD_NUMBER: _ClassVar[int]
    ABSENT_DRIVES_FIELD_NUMBER: _ClassVar[int]
    blocks: int
    bytes: int
    sources: _containers.RepeatedCompositeFieldContainer[SourceStats]
    erased: bool
    held_blocks: int
    failed_drives: _containers.RepeatedScalarFieldContainer[str]
    opaque_models: _containers.RepeatedScalarFieldContainer[str]
    unused_folders: _containers.RepeatedScalarFieldContainer[str]
    absent_drives: _containers.RepeatedScalarFieldContainer[str]
    def __init__(self, blocks: _Optional[int] = ..., bytes: _Optional[int] = ..., sources: _Optional[_Iterable[_Union[SourceStats, _Mapping]]] = ..., erased: bool = ..., held_blocks: _Optional[int] = ..., failed_drives: _Optional[_Iterable[str]] = ..., opaque_models: _Optional[_Iterable[str]] = ..., unused_folders: _Optional[_Iterable[str]] = ..., absent_drives: _Optional[_Iterable[str]] = ...) -> None: ...

class ForgetDriveRequest(_message.Message):
    __slots__ = ("drive",)
    DRIVE_FIELD_NUMBER: _ClassVar[int]
    drive: str
    def __init__(self, drive: _Optional[str] = ...) -> None: ...

class ForgetDriveReply(_message.Message):
    __slots__ = ("forgotten", "saved", "absent_drives")
    FORGOTTEN_FIELD_NUMBER: _ClassVar[int]
    SAVED_FIELD_NUMBER: _ClassVar[int]
    ABSENT_DRIVES_FIELD_NUMBER: _ClassVar[int]
    forgotten: _containers.RepeatedScalarFieldContainer[str]
    saved: bool
    absent_drives: _containers.RepeatedScalarFieldContainer[str]
    def __init__(self, forgotten: _Optional[_Iterable[str]] = ..., saved: bool = ..., absent_drives: _Optional[_Iterable[str]] = ...) -> None: ...

class SourceStats(_message.Message):
    __slots__ = ("model", "writer", "blocks", "bytes")
    MODEL_FIELD_NUMBER: _ClassVar[int]
    WRITER_FIELD_NUMBER: _ClassVar[int]
    BLOCKS_FIELD_NUMBER: _ClassVar[int]
    BYTES_FIELD_NUMBER: _ClassVar[int]
    model: str
    writer: str
    blocks: int
    bytes: int
    def __init__(self, model: _Optional[str] = ..., writer: _Optional[str] = ..., blocks: _Optional[int] = ..., bytes: _Optional[int] = ...) -> None: ...

class SetModeRequest(_message.Message):
    __slots__ = ("model", "mode")
    MODEL_FIELD_NUMBER: _ClassVar[int]
    MODE_FIELD_NUMBER: _ClassVar[int]
    model: str
    mode: str
    def __init__(self, model: _Optional[str] = ..., mode: _Optional[str] = ...) -> None: ...

class SetModeReply(_message.Message):
    __slots__ = ("saved", "in_use")
    SAVED_FIELD_NUMBER: _ClassVar[int]
    IN_USE_FIELD_NUMBER: _ClassVar[int]
    saved: bool
    in_use: bool
    def __init__(self, saved: bool = ..., in_use: bool = ...) -> None: ...

class KeepInfo(_message.Message):
    __slots__ = ("name", "version", "model", "tokens", "blocks", "seconds", "blocks_here", "cut_short")
    NAME_FIELD_NUMBER: _ClassVar[int]
    VERSION_FIELD_NUMBER: _ClassVar[int]
    MODEL_FIELD_NUMBER: _ClassVar[int]
    TOKENS_FIELD_NUMBER: _ClassVar[int]
    BLOCKS_FIELD_NUMBER: _ClassVar[int]
    SECONDS_FIELD_NUMBER: _ClassVar[int]
    BLOCKS_HERE_FIELD_NUMBER: _ClassVar[int]
    CUT_SHORT_FIELD_NUMBER: _ClassVar[int]
    name: str
    version: int
    model: str
    tokens: int
    blocks: int
    seconds: float
    blocks_here: int
    cut_short: bool
    def __init__(self, name: _Optional[str] = ..., version: _Optional[int] = ..., model: _Optional[str] = ..., tokens: _Optional[int] = ..., blocks: _Optional[int] = ..., seconds: _Optional[float] = ..., blocks_here: _Optional[int] = ..., cut_short: bool = ...) -> None: ...

class KeepRequest(_message.Message):
    __slots__ = ("keep", "keys", "timeout_ms")
    KEEP_FIELD_NUMBER: _ClassVar[int]
    KEYS_FIELD_NUMBER: _ClassVar[int]
    TIMEOUT_MS_FIELD_NUMBER: _ClassVar[int]
    keep: KeepInfo
    keys: bytes
    timeout_ms: int
    def __init__(self, keep: _Optional[_Union[KeepInfo, _Mapping]] = ..., keys: _Optional[bytes] = ..., timeout_ms: _Optional[int] = ...) -> None: ...

class KeepReply(_message.Message):
    __slots__ = ("refusal", "lacks_blocks", "keep", "sizes")
    REFUSAL_FIELD_NUMBER: _ClassVar[int]
    LACKS_BLOCKS_FIELD_NUMBER: _ClassVar[int]
    KEEP_FIELD_NUMBER: _ClassVar[int]
    SIZES_FIELD_NUMBER: _ClassVar[int]
    refusal: str
    lacks_blocks: bool
    keep: KeepInfo
    sizes: bytes
    def __init__(self, refusal: _Optional[str] = ..., lacks_blocks: bool = ..., keep: _Optional[_Union[KeepInfo, _Mapping]] = ..., sizes: _Optional[bytes] = ...) -> None: ...

class ReleaseRequest(_message.Message):
    __slots__ = ("name", "oldest_version", "newest_version", "timeout_ms")
    NAME_FIELD_NUMBER: _ClassVar[int]
    OLDEST_VERSION_FIELD_NUMBER: _ClassVar[int]
    NEWEST_VERSION_FIELD_NUMBER: _ClassVar[int]
    TIMEOUT_MS_FIELD_NUMBER: _ClassVar[int]
    name: str
    oldest_version: int
    newest_version: int
    timeout_ms: int
    def __init__(self, name: _Optional[str] = ..., oldest_version: _Optional[int] = ..., newest_version: _Optional[int] = ..., timeout_ms: _Optional[int] = ...) -> None: ...

class ReleaseReply(_message.Message):
    __slots__ = ("released", "saved")
    RELEASED_FIELD_NUMBER: _ClassVar[int]
    SAVED_FIELD_NUMBER: _ClassVar[int]
    released: bool
    saved: bool
    def __init__(self, released: bool = ..., saved: bool = ...) -> None: ...

class ListKeepsRequest(_message.Message):
    __slots__ = ()
    def __init__(self) -> None: ...

class ListKeepsReply(_message.Message):
    __slots__ = ("keeps",)
    KEEPS_FIELD_NUMBER: _ClassVar[int]
    keeps: _containers.RepeatedCompositeFieldContainer[KeepInfo]
    def __init__(self, keeps: _Optional[_Iterable[_Union[KeepInfo, _Mapping]]] = ...) -> None: ...

class ListKeptRequest(_message.Message):
    __slots__ = ("name", "version", "start")
    NAME_FIELD_NUMBER: _ClassVar[int]
    VERSION_FIELD_NUMBER: _ClassVar[int]
    START_FIELD_NUMBER: _ClassVar[int]
    name: str
    version: int
    start: int
    def __init__(self, name: _Optional[str] = ..., version: _Optional[int] = ..., start: _Optional[int] = ...) -> None: ...

class ListKeptReply(_message.Message):
    __slots__ = ("fingerprints", "sizes")
    FINGERPRINTS_FIELD_NUMBER: _ClassVar[int]
    SIZES_FIELD_NUMBER: _ClassVar[int]
    fingerprints: bytes
    sizes: bytes
    def __init__(self, fingerprints: _Optional[bytes] = ..., sizes: _Optional[bytes] = ...) -> None: ...

class AttendRequest(_message.Message):
    __slots__ = ("keys", "dtype", "kv_heads", "block_tokens", "head_dim", "queries", "timeout_ms", "model")
    KEYS_FIELD_NUMBER: _ClassVar[int]
    DTYPE_FIELD_NUMBER: _ClassVar[int]
    KV_HEADS_FIELD_NUMBER: _ClassVar[int]
    BLOCK_TOKENS_FIELD_NUMBER: _ClassVar[int]
    HEAD_DIM_FIELD_NUMBER: _ClassVar[int]
    QUERIES_FIELD_NUMBER: _ClassVar[int]
    TIMEOUT_MS_FIELD_NUMBER: _ClassVar[int]
    MODEL_FIELD_NUMBER: _ClassVar[int]
    keys: bytes
    dtype: str
    kv_heads: int
    block_tokens: int
    head_dim: int
    queries: bytes
    timeout_ms: int
    model: str
    def __init__(self, keys: _Optional[bytes] = ..., dtype: _Optional[str] = ..., kv_heads: _Optional[int] = ..., block_tokens: _Optional[int] = ..., head_dim: _Optional[int] = ..., queries: _Optional[bytes] = ..., timeout_ms: _Optional[int] = ..., model: _Optional[str] = ...) -> None: ...

class AttendReply(_message.Message):
    __slots__ = ("output", "log_sum_exp", "missing", "late", "refusal")
    OUTPUT_FIELD_NUMBER: _ClassVar[int]
    LOG_SUM_EXP_FIELD_NUMBER: _ClassVar[int]
    MISSING_FIELD_NUMBER: _ClassVar[int]
    LATE_FIELD_NUMBER: _ClassVar[int]
    REFUSAL_FIELD_NUMBER: _ClassVar[int]
    output: bytes
    log_sum_exp: bytes
    missing: bytes
    late: bool
    refusal: str
    def __init__(self, output: _Optional[bytes] = ..., log_sum_exp: _Optional[bytes] = ..., missing: _Optional[bytes] = ..., late: bool = ..., refusal: _Optional[str] = ...) -> None: ...

class TraceRequest(_message.Message):
    __slots__ = ("trace_id", "log_id", "received", "stop", "close")
    TRACE_ID_FIELD_NUMBER: _ClassVar[int]
    LOG_ID_FIELD_NUMBER: _ClassVar[int]
    RECEIVED_FIELD_NUMBER: _ClassVar[int]
    STOP_FIELD_NUMBER: _ClassVar[int]
    CLOSE_FIELD_NUMBER: _ClassVar[int]
    trace_id: bytes
    log_id: bytes
    received: int
    stop: bool
    close: bool
    def __init__(self, trace_id: _Optional[bytes] = ..., log_id: _Optional[bytes] = ..., received: _Optional[int] = ..., stop: bool = ..., close: bool = ...) -> None: ...

class TraceReply(_message.Message):
    __slots__ = ("busy", "log_id", "pages", "more", "dropped_events", "time", "began", "shares")
    BUSY_FIELD_NUMBER: _ClassVar[int]
    LOG_ID_FIELD_NUMBER: _ClassVar[int]
    PAGES_FIELD_NUMBER: _ClassVar[int]
    MORE_FIELD_NUMBER: _ClassVar[int]
    DROPPED_EVENTS_FIELD_NUMBER: _ClassVar[int]
    TIME_FIELD_NUMBER: _ClassVar[int]
    BEGAN_FIELD_NUMBER: _ClassVar[int]
    SHARES_FIELD_NUMBER: _ClassVar[int]
    busy: bool
    log_id: bytes
    pages: _containers.RepeatedScalarFieldContainer[bytes]
    more: bool
    dropped_events: int
    time: float
    began: float
    shares: int
    def __init__(self, busy: bool = ..., log_id: _Optional[bytes] = ..., pages: _Optional[_Iterable[bytes]] = ..., more: bool = ..., dropped_events: _Optional[int] = ..., time: _Optional[float] = ..., began: _Optional[float] = ..., shares: _Optional[int] = ...) -> None: ...

class Refusal(_message.Message):
    __slots__ = ("reason", "denied", "final")
    REASON_FIELD_NUMBER: _ClassVar[int]
    DENIED_FIELD_NUMBER: _ClassVar[int]
    FINAL_FIELD_NUMBER: _ClassVar[int]
    reason: str
    denied: bool
    final: bool
    def __init__(self, reason: _Optional[str] = ..., denied: bool = ..., final: bool = ...) -> None: ...

class CacheDescription(_message.Message):
    __slots__ = ("model", "id", "fields", "in_use")
    class FieldsEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: str
        def __init__(self, key: _Optional[str] = ..., value: _Optional[str] = ...) -> None: ...
    MODEL_FIELD_NUMBER: _ClassVar[int]
    ID_FIELD_NUMBER: _ClassVar[int]
    FIELDS_FIELD_NUMBER: _ClassVar[int]
    IN_USE_FIELD_NUMBER: _ClassVar[int]
    model: str
    id: str
    fields: _containers.ScalarMap[str, str]
    in_use: bool
    def __init__(self, model: _Optional[str] = ..., id: _Optional[str] = ..., fields: _Optional[_Mapping[str, str]] = ..., in_use: bool = ...) -> None: ...

class DescribeRequest(_message.Message):
    __slots__ = ("caches",)
    CACHES_FIELD_NUMBER: _ClassVar[int]
    caches: _containers.RepeatedCompositeFieldContainer[CacheDescription]
    def __init__(self, caches: _Optional[_Iterable[_Union[CacheDescription, _Mapping]]] = ...) -> None: ...

class DescribeReply(_message.Message):
    __slots__ = ("refusal",)
    REFUSAL_FIELD_NUMBER: _ClassVar[int]
    refusal: str
    def __init__(self, refusal: _Optional[str] = ...) -> None: ...

class StatsRequest(_message.Message):
    __slots__ = ()
    def __init__(self) -> None: ...

class StatsReply(_message.Message):
    __slots__ = ("version", "uptime_s", "blocks", "max_blocks", "ram_bytes", "ram_used_bytes", "flash_bytes", "flash_used_bytes", "unwritten_bytes", "pinned_bytes", "lent_bytes", "ram_hits", "flash_hits", "misses", "read_bytes", "stored_blocks", "stored_bytes", "refused_blocks", "evicted_blocks", "corrupt_blocks", "matched_blocks", "unmatched_blocks", "drives", "node_id", "draining", "tenant", "tenants", "orphaned_share", "admission", "models", "cleared_blocks", "expired_blocks", "max_age_s", "cluster", "host_id", "kept_bytes", "keep_quota_bytes", "shards", "shards_away", "shard_restarts", "caches")
    VERSION_FIELD_NUMBER: _ClassVar[int]
    UPTIME_S_FIELD_NUMBER: _ClassVar[int]
    BLOCKS_FIELD_NUMBER: _ClassVar[int]
    MAX_BLOCKS_FIELD_NUMBER: _ClassVar[int]
    RAM_BYTES_FIELD_NUMBER: _ClassVar[int]
    RAM_USED_BYTES_FIELD_NUMBER: _ClassVar[int]
    FLASH_BYTES_FIELD_NUMBER: _ClassVar[int]
    FLASH_USED_BYTES_FIELD_NUMBER: _ClassVar[int]
    UNWRITTEN_BYTES_FIELD_NUMBER: _ClassVar[int]
    PINNED_BYTES_FIELD_NUMBER: _ClassVar[int]
    LENT_BYTES_FIELD_NUMBER: _ClassVar[int]
    RAM_HITS_FIELD_NUMBER: _ClassVar[int]
    FLASH_HITS_FIELD_NUMBER: _ClassVar[int]
    MISSES_FIELD_NUMBER: _ClassVar[int]
    READ_BYTES_FIELD_NUMBER: _ClassVar[int]
    STORED_BLOCKS_FIELD_NUMBER: _ClassVar[int]
    STORED_BYTES_FIELD_NUMBER: _ClassVar[int]
    REFUSED_BLOCKS_FIELD_NUMBER: _ClassVar[int]
    EVICTED_BLOCKS_FIELD_NUMBER: _ClassVar[int]
    CORRUPT_BLOCKS_FIELD_NUMBER: _ClassVar[int]
    MATCHED_BLOCKS_FIELD_NUMBER: _ClassVar[int]
    UNMATCHED_BLOCKS_FIELD_NUMBER: _ClassVar[int]
    DRIVES_FIELD_NUMBER: _ClassVar[int]
    NODE_ID_FIELD_NUMBER: _ClassVar[int]
    DRAINING_FIELD_NUMBER: _ClassVar[int]
    TENANT_FIELD_NUMBER: _ClassVar[int]
    TENANTS_FIELD_NUMBER: _ClassVar[int]
    ORPHANED_SHARE_FIELD_NUMBER: _ClassVar[int]
    ADMISSION_FIELD_NUMBER: _ClassVar[int]
    MODELS_FIELD_NUMBER: _ClassVar[int]
    CLEARED_BLOCKS_FIELD_NUMBER: _ClassVar[int]
    EXPIRED_BLOCKS_FIELD_NUMBER: _ClassVar[int]
    MAX_AGE_S_FIELD_NUMBER: _ClassVar[int]
    CLUSTER_FIELD_NUMBER: _ClassVar[int]
    HOST_ID_FIELD_NUMBER: _ClassVar[int]
    KEPT_BYTES_FIELD_NUMBER: _ClassVar[int]
    KEEP_QUOTA_BYTES_FIELD_NUMBER: _ClassVar[int]
    SHARDS_FIELD_NUMBER: _ClassVar[int]
    SHARDS_AWAY_FIELD_NUMBER: _ClassVar[int]
    SHARD_RESTARTS_FIELD_NUMBER: _ClassVar[int]
    CACHES_FIELD_NUMBER: _ClassVar[int]
    version: str
    uptime_s: float
    blocks: int
    max_blocks: int
    ram_bytes: int
    ram_used_bytes: int
    flash_bytes: int
    flash_used_bytes: int
    unwritten_bytes: int
    pinned_bytes: int
    lent_bytes: int
    ram_hits: int
    flash_hits: int
    misses: int
    read_bytes: int
    stored_blocks: int
    stored_bytes: int
    refused_blocks: int
    evicted_blocks: int
    corrupt_blocks: int
    matched_blocks: int
    unmatched_blocks: int
    drives: _containers.RepeatedCompositeFieldContainer[DriveStats]
    node_id: str
    draining: bool
    tenant: str
    tenants: _containers.RepeatedScalarFieldContainer[str]
    orphaned_share: float
    admission: AdmissionStats
    models: _containers.RepeatedCompositeFieldContainer[ModelStats]
    cleared_blocks: int
    expired_blocks: int
    max_age_s: float
    cluster: ClusterStats
    host_id: str
    kept_bytes: int
    keep_quota_bytes: int
    shards: int
    shards_away: int
    shard_restarts: int
    caches: _containers.RepeatedCompositeFieldContainer[CacheStats]
    def __init__(self, version: _Optional[str] = ..., uptime_s: _Optional[float] = ..., blocks: _Optional[int] = ..., max_blocks: _Optional[int] = ..., ram_bytes: _Optional[int] = ..., ram_used_bytes: _Optional[int] = ..., flash_bytes: _Optional[int] = ..., flash_used_bytes: _Optional[int] = ..., unwritten_bytes: _Optional[int] = ..., pinned_bytes: _Optional[int] = ..., lent_bytes: _Optional[int] = ..., ram_hits: _Optional[int] = ..., flash_hits: _Optional[int] = ..., misses: _Optional[int] = ..., read_bytes: _Optional[int] = ..., stored_blocks: _Optional[int] = ..., stored_bytes: _Optional[int] = ..., refused_blocks: _Optional[int] = ..., evicted_blocks: _Optional[int] = ..., corrupt_blocks: _Optional[int] = ..., matched_blocks: _Optional[int] = ..., unmatched_blocks: _Optional[int] = ..., drives: _Optional[_Iterable[_Union[DriveStats, _Mapping]]] = ..., node_id: _Optional[str] = ..., draining: bool = ..., tenant: _Optional[str] = ..., tenants: _Optional[_Iterable[str]] = ..., orphaned_share: _Optional[float] = ..., admission: _Optional[_Union[AdmissionStats, _Mapping]] = ..., models: _Optional[_Iterable[_Union[ModelStats, _Mapping]]] = ..., cleared_blocks: _Optional[int] = ..., expired_blocks: _Optional[int] = ..., max_age_s: _Optional[float] = ..., cluster: _Optional[_Union[ClusterStats, _Mapping]] = ..., host_id: _Optional[str] = ..., kept_bytes: _Optional[int] = ..., keep_quota_bytes: _Optional[int] = ..., shards: _Optional[int] = ..., shards_away: _Optional[int] = ..., shard_restarts: _Optional[int] = ..., caches: _Optional[_Iterable[_Union[CacheStats, _Mapping]]] = ...) -> None: ...

class CacheStats(_message.Message):
    __slots__ = ("model", "tag", "blocks", "held_bytes", "hits", "descriptions")
    MODEL_FIELD_NUMBER: _ClassVar[int]
    TAG_FIELD_NUMBER: _ClassVar[int]
    BLOCKS_FIELD_NUMBER: _ClassVar[int]
    HELD_BYTES_FIELD_NUMBER: _ClassVar[int]
    HITS_FIELD_NUMBER: _ClassVar[int]
    DESCRIPTIONS_FIELD_NUMBER: _ClassVar[int]
    model: str
    tag: int
    blocks: int
    held_bytes: int
    hits: int
    descriptions: _containers.RepeatedCompositeFieldContainer[CacheDescription]
    def __init__(self, model: _Optional[str] = ..., tag: _Optional[int] = ..., blocks: _Optional[int] = ..., held_bytes: _Optional[int] = ..., hits: _Optional[int] = ..., descriptions: _Optional[_Iterable[_Union[CacheDescription, _Mapping]]] = ...) -> None: ...

class ClusterStats(_message.Message):
    __slots__ = ("members", "replicas", "unconfirmed_blocks", "survey")
    MEMBERS_FIELD_NUMBER: _ClassVar[int]
    REPLICAS_FIELD_NUMBER: _ClassVar[int]
    UNCONFIRMED_BLOCKS_FIELD_NUMBER: _ClassVar[int]
    SURVEY_FIELD_NUMBER: _ClassVar[int]
    members: _containers.RepeatedCompositeFieldContainer[MemberStats]
    replicas: int
    unconfirmed_blocks: int
    survey: Survey
    def __init__(self, members: _Optional[_Iterable[_Union[MemberStats, _Mapping]]] = ..., replicas: _Optional[int] = ..., unconfirmed_blocks: _Optional[int] = ..., survey: _Optional[_Union[Survey, _Mapping]] = ...) -> None: ...

class MemberStats(_message.Message):
    __slots__ = ("node_id", "address", "near", "missed_erasures")
    NODE_ID_FIELD_NUMBER: _ClassVar[int]
    ADDRESS_FIELD_NUMBER: _ClassVar[int]
    NEAR_FIELD_NUMBER: _ClassVar[int]
    MISSED_ERASURES_FIELD_NUMBER: _ClassVar[int]
    node_id: str
    address: str
    near: bool
    missed_erasures: int
    def __init__(self, node_id: _Optional[str] = ..., address: _Optional[str] = ..., near: bool = ..., missed_erasures: _Optional[int] = ...) -> None: ...

class ModelStats(_message.Message):
    __slots__ = ("name", "mode", "ram_hits", "flash_hits", "misses", "read_bytes", "stored_blocks", "stored_bytes", "matched_blocks", "unmatched_blocks", "held_bytes")
    NAME_FIELD_NUMBER: _ClassVar[int]
    MODE_FIELD_NUMBER: _ClassVar[int]
    RAM_HITS_FIELD_NUMBER: _ClassVar[int]
    FLASH_HITS_FIELD_NUMBER: _ClassVar[int]
    MISSES_FIELD_NUMBER: _ClassVar[int]
    READ_BYTES_FIELD_NUMBER: _ClassVar[int]
    STORED_BLOCKS_FIELD_NUMBER: _ClassVar[int]
    STORED_BYTES_FIELD_NUMBER: _ClassVar[int]
    MATCHED_BLOCKS_FIELD_NUMBER: _ClassVar[int]
    UNMATCHED_BLOCKS_FIELD_NUMBER: _ClassVar[int]
    HELD_BYTES_FIELD_NUMBER: _ClassVar[int]
    name: str
    mode: str
    ram_hits: int
    flash_hits: int
    misses: int
    read_bytes: int
    stored_blocks: int
    stored_bytes: int
    matched_blocks: int
    unmatched_blocks: int
    held_bytes: int
    def __init__(self, name: _Optional[str] = ..., mode: _Optional[str] = ..., ram_hits: _Optional[int] = ..., flash_hits: _Optional[int] = ..., misses: _Optional[int] = ..., read_bytes: _Optional[int] = ..., stored_blocks: _Optional[int] = ..., stored_bytes: _Optional[int] = ..., matched_blocks: _Optional[int] = ..., unmatched_blocks: _Optional[int] = ..., held_bytes: _Optional[int] = ...) -> None: ...

class AdmissionStats(_message.Message):
    __slots__ = ("state", "headroom", "budget_left", "queued_reads", "refused_blocks", "resources")
    class RefusedBlocksEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: int
        def __init__(self, key: _Optional[str] = ..., value: _Optional[int] = ...) -> None: ...
    STATE_FIELD_NUMBER: _ClassVar[int]
    HEADROOM_FIELD_NUMBER: _ClassVar[int]
    BUDGET_LEFT_FIELD_NUMBER: _ClassVar[int]
    QUEUED_READS_FIELD_NUMBER: _ClassVar[int]
    REFUSED_BLOCKS_FIELD_NUMBER: _ClassVar[int]
    RESOURCES_FIELD_NUMBER: _ClassVar[int]
    state: str
    headroom: float
    budget_left: float
    queued_reads: int
    refused_blocks: _containers.ScalarMap[str, int]
    resources: _containers.RepeatedCompositeFieldContainer[ResourceStats]
    def __init__(self, state: _Optional[str] = ..., headroom: _Optional[float] = ..., budget_left: _Optional[float] = ..., queued_reads: _Optional[int] = ..., refused_blocks: _Optional[_Mapping[str, int]] = ..., resources: _Optional[_Iterable[_Union[ResourceStats, _Mapping]]] = ...) -> None: ...

class ResourceStats(_message.Message):
    __slots__ = ("name", "capacity_bytes_per_s", "average_bytes_per_s", "peak_bytes_per_s")
    NAME_FIELD_NUMBER: _ClassVar[int]
    CAPACITY_BYTES_PER_S_FIELD_NUMBER: _ClassVar[int]
    AVERAGE_BYTES_PER_S_FIELD_NUMBER: _ClassVar[int]
    PEAK_BYTES_PER_S_FIELD_NUMBER: _ClassVar[int]
    name: str
    capacity_bytes_per_s: float
    average_bytes_per_s: float
    peak_bytes_per_s: float
    def __init__(self, name: _Optional[str] = ..., capacity_bytes_per_s: _Optional[float] = ..., average_bytes_per_s: _Optional[float] = ..., peak_bytes_per_s: _Optional[float] = ...) -> None: ...

class DriveStats(_message.Message):
    __slots__ = ("path", "state", "fault", "size_bytes", "used_bytes", "read_bytes", "written_bytes", "errors", "bytes_per_s", "written_today_bytes", "write_budget_bytes", "failures")
    PATH_FIELD_NUMBER: _ClassVar[int]
    STATE_FIELD_NUMBER: _ClassVar[int]
    FAULT_FIELD_NUMBER: _ClassVar[int]
    SIZE_BYTES_FIELD_NUMBER: _ClassVar[int]
    USED_BYTES_FIELD_NUMBER: _ClassVar[int]
    READ_BYTES_FIELD_NUMBER: _ClassVar[int]
    WRITTEN_BYTES_FIELD_NUMBER: _ClassVar[int]
    ERRORS_FIELD_NUMBER: _ClassVar[int]
    BYTES_PER_S_FIELD_NUMBER: _ClassVar[int]
    WRITTEN_TODAY_BYTES_FIELD_NUMBER: _ClassVar[int]
    WRITE_BUDGET_BYTES_FIELD_NUMBER: _ClassVar[int]
    FAILURES_FIELD_NUMBER: _ClassVar[int]
    path: str
    state: str
    fault: str
    size_bytes: int
    used_bytes: int
    read_bytes: int
    written_bytes: int
    errors: int
    bytes_per_s: float
    written_today_bytes: int
    write_budget_bytes: int
    failures: int
    def __init__(self, path: _Optional[str] = ..., state: _Optional[str] = ..., fault: _Optional[str] = ..., size_bytes: _Optional[int] = ..., used_bytes: _Optional[int] = ..., read_bytes: _Optional[int] = ..., written_bytes: _Optional[int] = ..., errors: _Optional[int] = ..., bytes_per_s: _Optional[float] = ..., written_today_bytes: _Optional[int] = ..., write_budget_bytes: _Optional[int] = ..., failures: _Optional[int] = ...) -> None: ...
