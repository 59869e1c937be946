"""A KV connector that moves nothing, and whose ranks finish each send at different steps."""

from vllm.distributed.kv_transfer.kv_connector.v1.base import (
    KVConnectorBase_V1,
    KVConnectorMetadata,
)


class NoMetadata(KVConnectorMetadata):
    pass


class SlowSender(KVConnectorBase_V1):
    _earlier = frozenset()

    def get_num_new_matched_tokens(self, request, num_computed_tokens):
        return 0, False

    def build_connector_meta(self, scheduler_output):
        return NoMetadata()

    def request_finished(self, request, block_ids):
        return True, None

    def get_finished(self, finished_req_ids):
        import torch.distributed as dist

        late, self._earlier = self._earlier, set(finished_req_ids)
        return set(late if dist.get_rank() else finished_req_ids), None

    def _nothing(self, *_, **__):
        pass

    update_state_after_alloc = start_load_kv = wait_for_layer_load = _nothing
    save_kv_layer = wait_for_save = _nothing
