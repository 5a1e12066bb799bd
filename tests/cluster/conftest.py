import pytest
from etcd import Etcd
from fixtures import box, clean_process  # noqa: F401
from network import Network


@pytest.fixture
def network(tmp_path):
    network = Network(tmp_path)
    yield network
    network.close()


@pytest.fixture
def new_etcd(network):
    made = []
    yield (
        lambda *arguments, **options: made.append(Etcd(network, *arguments, **options)) or made[-1]
    )
    for etcd in made:
        etcd.close()
