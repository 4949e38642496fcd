def pytest_generate_tests(metafunc):
    count = metafunc.config.getoption("--kernel-seeds")
    if "seed" in metafunc.fixturenames:
        metafunc.parametrize("seed", range(count))
    if "rare_seed" in metafunc.fixturenames:
        metafunc.parametrize("rare_seed", range(count // 15))
