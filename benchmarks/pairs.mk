# The runs of docs/results.md: `make pairs DATA=FOLDER`, then `make ablations DATA=FOLDER`.
# A finished stage is kept, and an interrupted one resumes.

RUN ?= runs/pairs
ROWS := $(RUN)-ablations

PAIRS = $(PYTHON) train.py --dataset custom --cache $(RUN)/features \
	--data "$(or $(DATA),$(error name the data set, as in make pairs DATA=FOLDER))"
MLE = $(PAIRS) --stage mle --backbone resnet18 --freeze-backbone --width 128 --layers 2 --feed-forward 256 \
	--max-length 80 --epochs 7 --lr 2e-3 --warmup 100 --lr-decay 0.8
DEFAULT_RL = $(PAIRS) --stage rl --lr 6e-4 --init $(RUN)/mle
PAPER_RL = $(PAIRS) --stage rl --lr 2e-4 --init $(ROWS)/base/mle
ROW = --epochs 4 --run $(ROWS)/$@ && $(EVALUATE)
EVALUATE = $(PYTHON) evaluate.py --run $(ROWS)/$@ > /dev/null

SEEDS := $(addprefix default-seed,0 1 2) $(addprefix paper-seed,0 1 2)
FUSIONS := $(addprefix fusion-,none concat add mul)

.PHONY: pairs ablations pairs-mle base-mle base

pairs: pairs-mle
	$(DEFAULT_RL) --epochs 8 --run $(RUN)
	$(PYTHON) evaluate.py --run $(RUN)

ablations: base $(SEEDS) $(FUSIONS)
	$(PYTHON) benchmarks/ablations.py $(addprefix $(ROWS)/,$(SEEDS) base $(FUSIONS))

pairs-mle: .venv/installed
	$(MLE) --run $(RUN)

base-mle: pairs-mle  # which fills the cache
	$(MLE) --recipe paper --select loss --fusion none --run $(ROWS)/base

base: base-mle
	$(EVALUATE)

default-seed%: pairs-mle
	$(DEFAULT_RL) --seed $* $(ROW)

paper-seed%: base-mle
	$(PAPER_RL) --fusion pvf --seed $* $(ROW)

fusion-%: base-mle
	$(PAPER_RL) --fusion $* $(ROW)
