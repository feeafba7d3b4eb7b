PYTHON ?= python3
MARKS ?= not slow
BIN := .venv/bin

# Installs Debian packages, as root or through sudo. Fails where there is no apt.
SUDO := $(if $(filter 0,$(shell id -u)),,sudo)
apt_install = command -v apt-get >/dev/null && $(SUDO) apt-get update -qq && \
	$(SUDO) env DEBIAN_FRONTEND=noninteractive apt-get install -y -qq $(1)

.PHONY: run test test-lowest gpu-check lint docs benchmarks setup
.NOTPARALLEL: # pip has no lock
.PRECIOUS: .venv/installed-%

run: setup
	$(BIN)/trialyard run experiments/fashion.yml $(if $(PORT),--port $(PORT))

# The tests start hundreds of Pythons, so none may have to compile a module that was edited.
test: setup .venv/installed-test
	@command -v chromium >/dev/null || command -v google-chrome >/dev/null || \
		{ $(call apt_install,chromium); } || echo "The browser tests need chromium on PATH." >&2
	@PATH=$$PATH:/usr/sbin:/sbin command -v ip >/dev/null || \
		{ $(call apt_install,iproute2); } || echo "The Ray tests need ip from iproute2." >&2
	@PATH=$$PATH:/usr/sbin:/sbin command -v sshd >/dev/null || \
		echo "The SSH tests need sshd from openssh-server." >&2
	$(BIN)/python -m compileall -q src
	$(BIN)/pytest --numprocesses 3 --dist worksteal -m "$(MARKS)" $(PYTEST_FLAGS)

# Tests the lower bounds of pyproject.toml, in an environment that is deleted afterwards.
test-lowest:
	set -e; folder=$$(mktemp -d); trap 'rm -rf "$$folder"' EXIT; trap 'exit 1' HUP INT TERM; \
	$(PYTHON) -m venv "$$folder"; "$$folder/bin/python" -m pip install -q uv; \
	install() { "$$folder/bin/uv" pip install -q --python "$$folder" "$$@"; }; \
	install --resolution lowest-direct -r pyproject.toml --extra bohb --extra mlflow --extra onnx; \
	install --no-deps --editable .; install hypothesis openpyxl playwright "pytest>=8.2" "lightning==2.5.0"; \
	"$$folder/bin/pytest" @tests/lowest.txt $(PYTEST_FLAGS)

# Needs an NVIDIA GPU. STEPS chooses some of those in benchmarks/gpu_check.py.
gpu-check: setup .venv/installed-gpu-check
	$(BIN)/python -m benchmarks.gpu_check $(STEPS)

lint: .venv/installed-lint
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports

# Writes the reference of the commands and of the Python API from the code.
docs: .venv/installed
	$(BIN)/python docs/generate.py

benchmarks: setup .venv/installed-benchmarks

setup: .venv/installed
	@$(BIN)/trialyard data fashion-mnist || \
		{ $(call apt_install,dataset-fashion-mnist) && $(BIN)/trialyard data fashion-mnist; }

.venv/installed: pyproject.toml constraints.txt src/trialyard_hook.pth
	$(PYTHON) -m venv .venv || { $(call apt_install,python3-venv) && $(PYTHON) -m venv .venv; }
	$(BIN)/python -m pip install --constraint constraints.txt --editable .
	$(BIN)/python -m compileall -q src
	touch $@

# Adds one of pyproject.toml's extras.
.venv/installed-%: .venv/installed
	$(BIN)/python -m pip install --constraint constraints.txt --editable ".[$*]"
	touch $@
