# The runs of docs/results.md. A finished stage is kept, and an interrupted one resumes.
# `OMP_NUM_THREADS=1 make -j2 ...` runs two at a time.

SPLIT ?= test
RUNS ?= runs
SEEDS = 0 1 2
STUDIES = $(or $(DATA),$(error name the data set, as in make $@ DATA=FOLDER))
MLE = $(PYTHON) train.py --stage mle --run $(RUNS)/$@
RL = $(PYTHON) train.py --stage rl --run $(RUNS)/$@
EVALUATE = $(PYTHON) evaluate.py --split $(SPLIT)
SWEEP = $(EVALUATE) --run $(RUNS)/$@
SEED = --seed $(or $(word 2,$(subst -seed, ,$@)),0)

.PHONY: boxed boxed-seeds pairs notes own demo-seeds table1 table1-data tables
.SECONDARY:

boxed boxed-seed1 boxed-seed2: .venv/installed
	$(MLE) --dataset custom --small --data "$(STUDIES)/manifest.csv" $(SEED)
	$(RL) --dataset custom
	$(SWEEP) --grid 0.1

boxed-seeds: boxed boxed-seed1 boxed-seed2
	$(EVALUATE) --seeds $(addprefix $(RUNS)/,$^)

LABELS ?= $(DATA)/../labelled/labels.csv

pairs: .venv/installed
	$(MLE) --dataset custom --small --freeze-backbone --data "$(STUDIES)" --labels "$(LABELS)"
	$(RL) --dataset custom
	$(SWEEP) --grid 0.1

notes: .venv/installed
	$(MLE) --dataset custom --small --freeze-backbone --data "$(STUDIES)/manifest.csv"
	$(RL) --dataset custom
	$(SWEEP) --grid 0.25

# The drawings, under both recipes.
demo-seeds: $(foreach recipe,default paper,$(SEEDS:%=demo-$(recipe)-seed%))

demo-%: .venv/installed
	$(MLE) --dataset synthetic --recipe $(word 2,$(subst -, ,$@)) $(SEED)
	$(RL) --dataset synthetic
	$(SWEEP) --grid 0.2

# An objective of one's own, which only PVF can serve.
own: pairs
	$(RL) --dataset custom --init $(RUNS)/pairs/mle --objectives bleu1,benchmarks.own:brevity
	$(SWEEP) --grid 0.25 --metric benchmarks.own:brevity

# The paper's tables with unrelated images: `make table1 IU=FOLDER IMAGES=FOLDER`, and `make tables` for 5 and 6 too.
FUSIONS = pvf none concat add mul
BLIND = --dataset iu --cache $(RUNS)/unrelated/features
BLIND_RL = --epochs 5 --lr 4e-5 --alpha 100

table1: $(SEEDS:%=fusion-pvf-seed%)
	$(EVALUATE) --seeds $(addprefix $(RUNS)/,$^)

tables: $(foreach fusion,$(FUSIONS),$(SEEDS:%=fusion-$(fusion)-seed%))
	$(EVALUATE) --table $(addprefix $(RUNS)/,$^) --pref 1,0 --pref 0,1

table1-data: .venv/installed
	$(PYTHON) benchmarks/unrelated_images.py "$(IU)/annotation.json" "$(IMAGES)" $(RUNS)/unrelated/data

base-seed%: table1-data
	$(MLE) $(BLIND) --data $(RUNS)/unrelated/data --recipe paper --text r2gen --views 1 --fusion none $(SEED) \
		--backbone resnet10 --weights random --image-size 128 --freeze-backbone --batch-size 16 \
		--width 128 --layers 2 --heads 4 --feed-forward 256 --epochs 5 --lr-decay 0.8 --select loss

.SECONDEXPANSION:
fusion-%: base-$$(word 3,$$(subst -, ,$$@))
	$(RL) $(BLIND) $(BLIND_RL) --init $(RUNS)/$</mle --fusion $(word 2,$(subst -, ,$@))
	$(SWEEP) --grid 0.2
