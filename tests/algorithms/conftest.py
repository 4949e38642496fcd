from tests.covering import seeds


def pytest_generate_tests(metafunc):
    count = metafunc.config.getoption("--kernel-seeds")
    if "seed" in metafunc.fixturenames:
        metafunc.parametrize("seed", range(count) if count else seeds(60, on_a_cpu=36))
    if "rare_seed" in metafunc.fixturenames:
        metafunc.parametrize("rare_seed", range((count or 60) // 15))
