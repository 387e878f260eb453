# The runs of docs/results.md. A finished stage is kept, and an interrupted one resumes.
# `OMP_NUM_THREADS=1 make -j2 ...` runs two at a time.

SPLIT ?= test
STUDIES = $(or $(DATA),$(error name the data set, as in make $@ DATA=FOLDER))
TRAIN = $(PYTHON) train.py --dataset custom
SMALL = --backbone resnet18 --backbone-depth 3 --width 128 --layers 2 --heads 4 --feed-forward 256 --max-length 80
EVALUATE = $(PYTHON) evaluate.py --split $(SPLIT)

.PHONY: boxed boxed-mle boxed-seeds boxed-wide ablations paper paper-mle pairs pairs-mle own own-mle notes table1

BOXED = $(TRAIN) --stage mle $(SMALL) --data "$(STUDIES)/manifest.csv" --objectives bleu1,detail_f1 --image-size 160 \
	--epochs 12 --warmup 50 --lr 4e-3 --backbone-lr 4e-4 --lr-decay 0.85 --no-findings-first
BOXED_RL = $(TRAIN) --stage rl --freeze-backbone --cache runs/boxed/features --epochs 6 --lr 6e-4

boxed: boxed-mle
	$(BOXED_RL) --run runs/boxed
	$(EVALUATE) --run runs/boxed --grid 0.1

boxed-mle: .venv/installed
	$(BOXED) --run runs/boxed

boxed-seeds: boxed boxed-seed1 boxed-seed2
	$(EVALUATE) --seeds runs/boxed runs/boxed-seed1 runs/boxed-seed2

boxed-seed%: .venv/installed
	$(BOXED) --seed $* --run runs/boxed-seed$*
	$(BOXED_RL) --seed $* --run runs/boxed-seed$*
	$(EVALUATE) --run runs/boxed-seed$* --grid 0.1

# The presets' width and rates, on a frozen backbone.
boxed-wide: .venv/installed
	$(TRAIN) --stage mle --data "$(STUDIES)/manifest.csv" --objectives bleu1,detail_f1 --backbone resnet18 \
		--backbone-depth 3 --image-size 160 --patch-grid 5 --freeze-backbone --epochs 5 --run runs/boxed-wide
	$(TRAIN) --stage rl --epochs 1 --run runs/boxed-wide
	$(PYTHON) evaluate.py --split val --run runs/boxed-wide --grid 0.5

# The paper's recipe at several rates: on boxed from the default's backbone, and on the demo's drawings.
paper: paper-boxed-1e-4 paper-boxed-1e-3 paper-demo-1e-4 paper-demo-1e-3

paper-mle: boxed-mle
	$(TRAIN) --stage mle --recipe paper --init runs/boxed/mle --freeze-backbone --cache runs/boxed/features \
		--epochs 3 --warmup 50 --lr-decay 0.7 --run runs/paper-boxed
	$(PYTHON) train.py --stage mle --recipe paper $(DEMO) --run runs/paper-demo

paper-boxed-%: paper-mle
	$(BOXED_RL) --init runs/paper-boxed/mle --lr $* --run runs/$@
	$(PYTHON) evaluate.py --split val --run runs/$@ --grid 0.2

paper-demo-%: paper-mle
	$(PYTHON) train.py --stage rl --dataset synthetic --init runs/paper-demo/mle --lr $* --run runs/$@
	$(PYTHON) evaluate.py --split val --run runs/$@ --grid 0.2

RUN ?= runs/pairs
LABELS ?= $(DATA)/../labelled/labels.csv
FROZEN = $(SMALL) --patch-grid 7 --freeze-backbone
PAIRS = $(TRAIN) --stage mle $(FROZEN) --cache $(RUN)/features --data "$(STUDIES)" --labels "$(LABELS)" \
	--objectives bleu1,abnormal_f1 --epochs 9 --warmup 100 --lr-decay 0.85
PAIRS_RL = $(TRAIN) --stage rl --cache $(RUN)/features --lr 3e-4

pairs: pairs-mle
	$(PAIRS_RL) --epochs 6 --run $(RUN)
	$(EVALUATE) --run $(RUN) --grid 0.1

pairs-mle: .venv/installed
	$(PAIRS) --run $(RUN)

WITHOUT_none :=
WITHOUT_entropy := --entropy 0
WITHOUT_flaws := --flaw-penalty 0
WITHOUT_kl := --kl 0
WITHOUT_balance := --no-balance
WITHOUT_modulation := --no-modulation

ablations: $(addprefix without-,none entropy flaws kl balance modulation)

without-%: pairs-mle
	$(PAIRS_RL) --init $(RUN)/mle --epochs 3 $(WITHOUT_$*) --run runs/without-$*
	$(PYTHON) evaluate.py --split val --run runs/without-$* --grid 1

# RL alone on the drawings, with an objective of one's own.
own: $(addprefix own-without-,none flaws balance modulation)

own-mle: .venv/installed
	$(PYTHON) train.py --stage mle --dataset synthetic --no-findings --run runs/own

own-without-%: own-mle
	$(PYTHON) train.py --stage rl --dataset synthetic --init runs/own/mle --objectives bleu1,benchmarks.own:brevity \
		$(WITHOUT_$*) --run runs/$@
	$(PYTHON) evaluate.py --split val --run runs/$@ --grid 0.25

notes: .venv/installed
	$(TRAIN) --stage mle $(FROZEN) --data "$(STUDIES)/manifest.csv" --warmup 20 --run runs/notes
	$(TRAIN) --stage rl --epochs 20 --lr-decay 0.95 --patience 0 --run runs/notes
	$(EVALUATE) --run runs/notes --grid 0.25

# The paper's Table 1 with unrelated images: `make table1 IU=FOLDER IMAGES=FOLDER`.
TABLE1 ?= runs/table1
BLIND = $(PYTHON) train.py --dataset iu --data $(TABLE1)/data --run $(TABLE1) --batch-size 16

table1: .venv/installed
	$(PYTHON) benchmarks/unrelated_images.py "$(IU)/annotation.json" "$(IMAGES)" $(TABLE1)/data
	$(BLIND) --stage mle --recipe paper --text r2gen --views 1 --backbone resnet10 --weights random --image-size 128 \
		--freeze-backbone --width 128 --layers 2 --heads 4 --feed-forward 256 --epochs 5 --lr-decay 0.8 --select loss
	$(BLIND) --stage rl --epochs 5 --lr 3e-4 --lr-decay 0.85
	$(EVALUATE) --run $(TABLE1)
