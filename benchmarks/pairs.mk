# The runs of docs/results.md. A finished stage is kept, and an interrupted one resumes.
# `OMP_NUM_THREADS=1 make -j2 ...` runs two at a time.

RUN ?= runs/pairs
SPLIT ?= test
LABELS ?= $(DATA)/../labelled/labels.csv
IU ?= $(DATA)/../iu
STUDIES = $(or $(DATA),$(error name the data set, as in make pairs DATA=FOLDER))

TRAIN = $(PYTHON) train.py --dataset custom --cache $(RUN)/features
SMALL = --backbone resnet18 --backbone-depth 3 --patch-grid 7 --freeze-backbone \
	--width 128 --layers 2 --heads 4 --feed-forward 256
MLE = $(TRAIN) --stage mle $(SMALL) --data "$(STUDIES)" --labels "$(LABELS)" --objectives bleu1,abnormal_f1 \
	--max-length 80 --epochs 9 --warmup 100 --lr-decay 0.85
RL = $(TRAIN) --stage rl
EVALUATE = $(PYTHON) evaluate.py --split $(SPLIT)

SEEDS := 0 1 2
ABLATION_kl := --kl 0
ABLATION_flaw-penalty := --flaw-penalty 0
ABLATION_modulation := --no-modulation
ABLATION_brevity := --brevity 1
ABLATION_none :=

.PHONY: pairs pairs-mle pairs-seeds pairs-f1 pairs-indication ablations table1

pairs: pairs-mle
	$(RL) --run $(RUN)
	$(EVALUATE) --run $(RUN) --grid 0.1

pairs-mle: .venv/installed
	$(MLE) --run $(RUN)

pairs-seeds: pairs pairs-seed1 pairs-seed2
	$(EVALUATE) --seeds $(RUN) $(RUN)-seed1 $(RUN)-seed2

pairs-seed%: .venv/installed
	$(MLE) --seed $* --run $(RUN)-seed$*
	$(RL) --seed $* --run $(RUN)-seed$*
	$(EVALUATE) --run $(RUN)-seed$* --grid 0.1

pairs-f1: pairs-mle
	$(RL) --init $(RUN)/mle --objectives bleu1,f1 --run $(RUN)-f1
	$(EVALUATE) --run $(RUN)-f1

pairs-indication: $(addprefix pairs-indication,$(SEEDS))
	$(EVALUATE) --seeds $(addprefix $(RUN)-indication,$(SEEDS))

pairs-indication%: $(RUN)-manifest.csv
	$(MLE) --data $< --indication --seed $* --run $(RUN)-indication$*
	$(RL) --seed $* --run $(RUN)-indication$*
	$(EVALUATE) --run $(RUN)-indication$* --grid 0.5

$(RUN)-manifest.csv: | .venv/installed
	$(PYTHON) benchmarks/pairs_manifest.py "$(STUDIES)" "$(IU)" $@

ablations: $(addprefix without-,none kl flaw-penalty modulation brevity)

without-%: pairs-mle
	$(RL) --init $(RUN)/mle --epochs 2 $(ABLATION_$*) --run $(RUN)-without-$*
	$(PYTHON) evaluate.py --split val --run $(RUN)-without-$* --grid 1

# The paper's Table 1 with unrelated images: `make table1 IU=FOLDER IMAGES=FOLDER`.
TABLE1 ?= runs/table1
BLIND = $(PYTHON) train.py --dataset iu --data $(TABLE1)/data --run $(TABLE1) --batch-size 16

table1: .venv/installed
	$(PYTHON) benchmarks/unrelated_images.py "$(IU)/annotation.json" "$(IMAGES)" $(TABLE1)/data
	$(BLIND) --stage mle --recipe paper --text r2gen --views 1 --backbone resnet10 --weights random --image-size 128 \
		--freeze-backbone --width 128 --layers 2 --heads 4 --feed-forward 256 --epochs 5 --lr-decay 0.8 --select loss
	$(BLIND) --stage rl --epochs 5 --lr 3e-4 --lr-decay 0.85
	$(EVALUATE) --run $(TABLE1)
