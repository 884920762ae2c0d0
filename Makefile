BIN := .venv/bin
DEMO := out/demo

# Without cached bytecode, each process of the tests would compile PyTorch again.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: setup demo test lint docs

# OpenVDB verifies every VDB that the tests write. OPENVDB_PYTHON selects an existing interpreter that has it.
setup: .venv/installed
ifndef OPENVDB_PYTHON
	sh tools/setup.sh openvdb
endif

demo: .venv/installed
	$(BIN)/vfx-stylize sample plume $(DEMO) --frames 24
	$(BIN)/vfx-stylize run '$(DEMO)/plume.####.vdb' '$(DEMO)/swirls.####.vdb' --style swirls
	$(BIN)/vfx-stylize preview '$(DEMO)/plume.####.vdb' '$(DEMO)/swirls.####.vdb' --output $(DEMO)/before-after.mp4 \
		--quality final --albedo 0.5 --turntable 48 --fps 12 --size 512
	@echo "Open $(DEMO)/before-after.mp4"

# The allocator settings are the command's, which avoid most page faults.
test: export MALLOC_TRIM_THRESHOLD_ := 268435456
test: export MALLOC_MMAP_THRESHOLD_ := 33554432
test: export THP_MEM_ALLOC_ENABLE := 1
test: setup
	OMP_NUM_THREADS=1 $(BIN)/pytest --numprocesses auto --maxprocesses 8 --dist loadfile

lint: .venv/installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/lint-imports --no-cache
	$(BIN)/mypy

docs: .venv/installed
	$(BIN)/python docs/settings_page.py > docs/settings.md
	$(BIN)/python docs/keywords_module.py > keywords.new && mv keywords.new vfx_stylize/api/keywords.py
	$(BIN)/python houdini_hda/tools/generate.py

.venv/installed: pyproject.toml .python-version
	sh tools/setup.sh venv
	touch $@
