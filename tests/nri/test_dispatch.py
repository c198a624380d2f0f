import asyncio
from types import SimpleNamespace

from nri_plugin.nri.dispatch import Dispatcher
from nri_plugin.protos import nri_pb2


async def reply(*arguments):
    return b"answered"


def test_only_the_last_part_of_a_synchronize_ends_the_back_off():
    dispatcher, verdicts = Dispatcher(SimpleNamespace(synchronize=reply)), []
    for more in (True, True, False):
        part = nri_pb2.SynchronizeRequest(more=more).SerializeToString()
        asyncio.run(dispatcher.route("Synchronize", part).answer())
        verdicts.append(dispatcher.synchronized)
    assert verdicts == [False, False, True]


def test_an_event_that_we_did_not_subscribe_to_gets_an_empty_reply():
    change = nri_pb2.StateChangeEvent(event=5).SerializeToString()
    call = Dispatcher(SimpleNamespace(handle=reply)).route("StateChange", change)
    assert (call.name, asyncio.run(call.answer())) == ("StateChange", b"")
