PYTHON ?= python3
PIP := -m pip install --quiet --disable-pip-version-check
# The latest torch and libraries, without a framework.
LATEST := .venvs/latest
# Both frameworks, which have builds in common only for Python 3.10 and torch 2.1.
OLDEST := .venv
PARALLEL_PYTEST := -m pytest -n 2 --dist loadfile

# On a busy machine OpenCV lets OpenMP start fewer threads, and the frameworks' training then deadlocks.
export OPENCV_FOR_OPENMP_DYNAMIC_DISABLE := 1

.PHONY: env base-environments demo lint test test-latest test-oldest test-new-detectron2 test-new-mmdet test-package
.SECONDARY:

env: $(OLDEST)/.installed

# Safe with -j, unlike the editable installs, which all write ctxcalib.egg-info.
base-environments: $(patsubst environments/%.yml,.venvs/%/.created,$(wildcard environments/*.yml)) $(OLDEST)/.created

.bootstrap:
	$(PYTHON) $(PIP) --target $@ py-rattler pyyaml

$(OLDEST)/.created: environment.yml | .bootstrap
	PYTHONPATH=.bootstrap $(PYTHON) scripts/create_env.py $< $(@D)
	touch $@

.venvs/%/.created: environments/%.yml | .bootstrap
	PYTHONPATH=.bootstrap $(PYTHON) scripts/create_env.py $< $(@D)
	touch $@

$(LATEST)/.installed: $(LATEST)/.created pyproject.toml
	$(@D)/bin/python $(PIP) --no-compile --editable '.[dev]'
	touch $@

# The pins keep pip from replacing the builds that the frameworks were compiled against.
$(OLDEST)/.installed: $(OLDEST)/.created pyproject.toml
	$(@D)/bin/python $(PIP) --editable '.[test,test-docs]' 'numpy==1.23.*' 'torch==2.1.*'
	touch $@

.venvs/new-%/.installed: .venvs/new-%/.created pyproject.toml
	$(if $(findstring mmdet,$*),$(@D)/bin/python $(PIP) --no-deps onedl-mmdetection==3.5.1 onedl-mmengine==0.10.12 imaug)
	$(@D)/bin/python $(PIP) --editable '.[test]' 'torch==2.10.*'
	touch $@

demo: env
	$(OLDEST)/bin/python -m demo.run output/demo

lint: $(LATEST)/.installed
	$(<D)/bin/ruff check .
	$(<D)/bin/ruff format --check .
	$(<D)/bin/mypy
	$(<D)/bin/lint-imports

test: test-latest test-oldest

test-latest: $(LATEST)/.installed
	OMP_NUM_THREADS=1 $(<D)/bin/python $(PARALLEL_PYTEST) tests/core tests/others --ignore tests/others/test_docs.py

test-oldest: $(OLDEST)/.installed
	OMP_NUM_THREADS=1 $(<D)/bin/python $(PARALLEL_PYTEST) tests/adapters tests/others/test_docs.py tests/core

test-new-detectron2: .venvs/new-detectron2/.installed
	$(<D)/bin/python -m pytest tests/adapters/d2

test-new-mmdet: .venvs/new-mmdet/.installed
	$(<D)/bin/python -m pytest tests/adapters/mm

test-package: $(OLDEST)/.installed .venvs/package/.created
	$(<D)/bin/python -m pytest tests/package
