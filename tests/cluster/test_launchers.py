"""Workers that know only their number and the chief's address find each other."""

import socket
from concurrent.futures import ThreadPoolExecutor

import pytest

from trainer import Config, RunError, UsageError
from trainer.cluster import discovery, launchers, local


@pytest.fixture
def port(monkeypatch):
    found = int(local.free_addresses(1)[0].rpartition(":")[2])
    monkeypatch.setenv("MASTER_PORT", str(found - 1))
    launchers.addresses.cache_clear()
    return found


@pytest.mark.parametrize(
    "names",
    [
        "RANK WORLD_SIZE LOCAL_RANK LOCAL_WORLD_SIZE",
        " ".join(f"OMPI_COMM_WORLD_{n}" for n in ("RANK", "SIZE", "LOCAL_RANK", "LOCAL_SIZE")),
        "PMI_RANK PMI_SIZE MPI_LOCALRANKID MPI_LOCALNRANKS",
    ],
)
def test_each_launcher_s_variables_give_the_place_and_the_share_of_cards(names, monkeypatch):
    config = Config(strategy="spmd")
    assert not discovery.is_wanted(config)
    for name, value in zip(names.split(), "5814", strict=True):
        monkeypatch.setenv(name, value)
    assert discovery.is_wanted(config) and not discovery.is_wanted(Config())
    assert (launchers.rank(), discovery.card_sharers(config, 4)) == ((5, 8, 1, 4), (1, 4))
    with pytest.raises(UsageError, match="Set MASTER_ADDR"):
        discovery.find(config)
    monkeypatch.setenv(names.split()[0], "8")
    with pytest.raises(UsageError, match="name no worker"):
        launchers.rank()


def test_all_get_the_same_addresses_in_any_order_and_despite_a_stray_caller(port):
    def meet(number):
        return launchers.addresses(launchers.Rank(number, 3, number, 3), "private", 20)

    with ThreadPoolExecutor(3) as pool:
        meetings = [pool.submit(meet, number) for number in (2, 0)]
        while True:
            with socket.socket() as stray:
                if stray.connect_ex(("127.0.0.1", port)) == 0:
                    stray.sendall(b"GET /\n")
                    break
        (addresses,) = {meet(1), *(each.result() for each in meetings)}
    assert [address.partition(":")[0] for address in addresses] == ["127.0.0.1"] * 3


def test_a_worker_that_never_comes_is_named(port):
    with pytest.raises(RunError, match="no word from worker 1"):
        launchers.addresses(launchers.Rank(0, 2, 0, 2), "private", 0.05)
