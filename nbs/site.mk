# The notebooks in JupyterLab, and as a site. The top-level Makefile includes this file.
.PHONY: lab docs docs-check docs-serve browser
SITE_TOOLS := $(CURDIR)/.tools/site

# What the examples import. The few that compare with torch need the environment of `make test`.
EXAMPLE_PACKAGES := "dask[distributed]" gfloat h5netcdf iris-sample-data onnxruntime pytest safetensors

$(VENV)/.lab: $(ENV)
	$(BIN)/python -m pip install --quiet --disable-pip-version-check -e ".[lab,gguf,onnx,plugins,xarray]" $(EXAMPLE_PACKAGES)
	touch $@

lab: $(VENV)/.lab ## Open the notebooks in JupyterLab; LAB="--no-browser" passes options to it
	$(BIN)/jupyter lab nbs/guides/00_tutorial.ipynb --ServerApp.root_dir=. --allow-root $(LAB)

# Quarto finds its parts through the variables that conda's activation scripts set. The one for its native HTML parser
# is wrong there, which would leave it with a slower one.
docs: $(DEV) ## Build the site in _docs/ from the notebooks' stored outputs
	.ci/conda-tool site quarto=1.9 lychee=0.23
	export CONDA_PREFIX="$(SITE_TOOLS)" PATH="$(SITE_TOOLS)/bin:$$PATH"; \
	for script in "$$CONDA_PREFIX"/etc/conda/activate.d/*.sh; do . "$$script"; done; \
	QUARTO_DENO_DOM="$$DENO_DOM_PLUGIN" $(BIN)/python nbs/_site/build_site.py

docs-check: docs ## Build the site, then check every link and anchor in it
	"$(SITE_TOOLS)/bin/lychee" --offline --include-fragments --no-progress --root-dir "$(CURDIR)/_docs" _docs

# The slow tests open the site and JupyterLab in Chromium.
test-slow: docs browser $(VENV)/.lab

browser: $(DEV)
	.ci/browser

docs-serve: docs ## Build the site and serve it on port 8000; its search needs a server
	$(BIN)/python -m http.server --bind 127.0.0.1 --directory _docs 8000
