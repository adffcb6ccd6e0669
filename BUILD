# These targets run on a Python that has the dependencies installed: see docs/contributing.md.

package(default_visibility = ["//visibility:public"])

py_library(
    name = "base",
    srcs = [
        "src/paxclip/__init__.py",
        "src/paxclip/_requirements.py",
    ],
    imports = ["src"],
)

py_library(
    name = "optimizers_lib",
    srcs = glob(["src/paxclip/optimizers/**/*.py"]),
    deps = [":base"],
)

py_library(
    name = "learners_lib",
    srcs = glob([
        "src/paxclip/_run/*.py",
        "src/paxclip/learners/**/*.py",
    ]),
    deps = [":optimizers_lib"],
)

py_library(
    name = "configs_lib",
    srcs = glob(["src/paxclip/configs/**/*.py"]),
    deps = [":learners_lib"],
)

py_binary(
    name = "cli",
    srcs = ["src/paxclip/__main__.py"] + glob(["src/paxclip/_cli/**/*.py"]),
    main = "src/paxclip/__main__.py",
    deps = [":configs_lib"],
)

py_library(
    name = "test_support",
    testonly = True,
    srcs = ["tests/conftest.py"] + glob(["tests/support/*.py"]),
    data = [
        "docs/optax.md",
        "pyproject.toml",
    ] + glob(["tests/checkpoints/optax/*"]),
)

[
    py_test(
        name = test.removeprefix("tests/").removesuffix(".py").replace("/", "_"),
        size = "large",
        srcs = [
            test,
            "tests/support/run_pytest.py",
        ],
        args = [test],
        main = "tests/support/run_pytest.py",
        tags = [tag],
        deps = [
            library,
            ":test_support",
        ],
    )
    for folder, tag, library in [
        ("optimizers", "core", ":optimizers_lib"),
        ("learners", "pax", ":configs_lib"),
    ]
    for test in glob(["tests/%s/**/test_*.py" % folder])
]
