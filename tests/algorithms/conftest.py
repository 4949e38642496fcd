def pytest_generate_tests(metafunc):
    count = metafunc.config.getoption("--kernel-seeds")
    for name, seeds in ("seed", count), ("rare_seed", count // 15):
        if name in metafunc.fixturenames:
            metafunc.parametrize(name, range(seeds))
