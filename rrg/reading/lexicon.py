"""All the words that a phrasebook can hold. A sentence with any other stays out, whatever that word is."""

from typing import NamedTuple

LUNGS = ("Lung Opacity", "Lung Lesion", "Edema", "Consolidation", "Pneumonia", "Atelectasis")
PLEURA = ("Pneumothorax", "Pleural Effusion", "Pleural Other")
AIRSPACE = ("Lung Opacity", "Consolidation", "Pneumonia")

# ---- Stating a finding ----


class Naming(NamedTuple):
    wordings: str  # nouns with their article, or clauses, between bars. The first is the plain one
    details: str = ""  # those that can be given
    mention: str = ""  # how reports name it, where the rule labeler does not know


NAMINGS = {
    "Enlarged Cardiomediastinum": Naming("the mediastinum is widened|the cardiomediastinal silhouette is enlarged"),
    "Cardiomegaly": Naming(
        "the heart is enlarged|cardiomegaly|the heart size is enlarged|the cardiac silhouette is enlarged", "grade"
    ),
    "Lung Opacity": Naming("a lung opacity|a pulmonary opacity", "side zone"),
    "Lung Lesion": Naming("a lung nodule|a pulmonary nodule", "side zone"),
    "Edema": Naming("pulmonary edema", "grade"),
    "Consolidation": Naming("consolidation", "side zone"),
    "Pneumonia": Naming("pneumonia", "side zone"),
    "Atelectasis": Naming("atelectasis", "side zone"),
    "Pneumothorax": Naming("a pneumothorax", "side size"),
    "Pleural Effusion": Naming("a pleural effusion|an effusion", "side size"),
    "Pleural Other": Naming("pleural thickening", "side"),
    "Fracture": Naming("a fracture", "side"),
    "Support Devices": Naming("a support device"),
    "Scarring": Naming("lung scarring", "side zone", r"(?<!pleural )scar(?:s|ring)?"),
    "Mass": Naming("a lung mass", "side zone", r"(?<!mediastinal )(?<!breast )mass(?:es)?(?! effect)"),
    "Rib Fracture": Naming("a rib fracture", "side", r"ribs? fractures?|fractures? of(?: \S+){0,6} ribs?"),
    "Pacemaker": Naming("a pacemaker", "side", r"pace ?makers?|pacer"),
    "Central Line": Naming(
        "a central venous catheter|a central line",
        "side",
        r"picc|(?:central(?: venous)?|jugular|ij|subclavian|dialysis) (?:line|catheter)s?|port-a-cath|mediport",
    ),
    "Endotracheal Tube": Naming("an endotracheal tube", "", r"(?:endotracheal|et) tube|ett|intubated"),
    "Enteric Tube": Naming("an enteric tube", "", r"(?:enteric|nasogastric|orogastric|feeding|ng|og|dobb?hoff) tube"),
    "Chest Tube": Naming("a chest tube", "side", r"(?:chest|thoracostomy) (?:tubes?|drains?)|pigtail"),
    "Low Volumes": Naming(
        "low lung volumes|the lung volumes are low|the lungs are hypoinflated",
        mention=r"low (?:lung )?volumes?|volumes are (?:\w+ly )?low|hypoinflat\w+",
    ),
    "Hyperinflation": Naming(
        "the lungs are hyperinflated|the lungs are hyperexpanded|hyperinflation",
        mention=r"hyper(?:inflat|expan|aerat)\w+",
    ),
    "Emphysema": Naming("emphysema", mention=r"(?<!subcutaneous )(?<!tissue )emphysema(?:tous)?"),
    "Granuloma": Naming("a calcified granuloma", mention=r"granulomas?|granulomata"),
    "Elevated Diaphragm": Naming(
        "elevation of the diaphragm", "side", r"(?:elevat|eventrat)\w+(?=.*diaphragm)|(?<=diaphragm is )elevated"
    ),
    "Hilar Enlargement": Naming(
        "hilar enlargement",
        "side",
        r"hilar (?:enlargement|prominence|fullness|\w*adenopathy)|(?:enlarged|prominent) hil\w+",
    ),
    "Tracheal Deviation": Naming(
        "the trachea is deviated", mention=r"deviat\w+(?=.*trachea)|trachea\w*(?: is)? deviat\w+"
    ),
    "Hiatal Hernia": Naming("a hiatal hernia", mention=r"hiat(?:al|us) hernia"),
    "Tortuous Aorta": Naming(
        "the aorta is tortuous|the thoracic aorta is tortuous|tortuosity of the aorta", mention=r"tortuo\w+|unfold\w+"
    ),
    "Aortic Calcification": Naming(
        "aortic calcification|the aorta is atherosclerotic",
        mention=r"atheroscler\w+|calcifi\w+(?=(?: \w+){0,3} aort)|(?:aortic|aorta is) calcifi\w+",
    ),
    "Spondylosis": Naming(
        "degenerative changes of the spine|degenerative changes of the thoracic spine|thoracic spondylosis",
        mention=r"spondylosis|degenerative(?=.*spine)|osteophytes",
    ),
    "Scoliosis": Naming("scoliosis", mention=r"\w*scoliosis|\w+curvature"),
    "Sternotomy": Naming("sternotomy wires", mention=r"sternotomy|sternal wires"),
    "Surgical Clips": Naming("surgical clips", mention=r"clips"),
}
PLURALS = {"opacity": "opacities", "pneumothorax": "pneumothoraces", "mass": "masses"}  # the others add an s
ALREADY_PLURAL = ("volumes", "changes", "wires", "clips")

# ---- Denying findings ----
# Each entry: its class in the grammar of rrg.reading.wording, its words, its topics, and what else it denies.
# At any one word, the earlier entry wins.

_OUTLINE = r"(?: (?:size|silhouettes?|contours?))?"
_BONES = r"(?:(?:bony|osseous|skeletal) (?:structures|thorax)(?: of the thorax)?|bones)"
_ABNORMALITY = r"(?:abnormality|abnormalities|findings?|disease|process)"
_WELL = r"(?:(?:well|normally)[ -])?"

TERMS: list[tuple[str, str, tuple[str, ...], tuple[str, ...]]] = [
    # X: a denial
    ("X", r"(?:the )?lungs are (?:free|clear) of(?: any)?", ("lungs",), ()),
    ("N", rf"(?:are without|(?:show|reveal|demonstrate) no) acute {_ABNORMALITY}", (), ()),
    (
        "X",
        r"(?:there (?:is|are) |with )?no(?: evidence of| findings of)?|without(?: evidence of)?|negative for",
        (),
        (),
    ),
    # O: what it denies
    ("O", r"pneumothorax|pneumothoraces", ("Pneumothorax",), ()),
    ("O", r"(?:pleural )?effusions?|pleural fluid", ("Pleural Effusion",), ()),
    ("O", r"consolidation", ("Consolidation",), ("Pneumonia",)),
    ("O", r"pneumonia", ("Pneumonia",), ()),
    ("O", r"air ?space (?:disease|opacity|opacities)|infiltrates?", ("Lung Opacity",), AIRSPACE),
    ("O", r"opacity|opacities", ("Lung Opacity",), LUNGS),
    ("O", r"edema|vascular congestion", ("Edema",), ()),
    ("O", r"atelectasis", ("Atelectasis",), ()),
    ("O", r"nodules?|mass|masses", ("Lung Lesion",), ()),
    ("O", r"cardiomegaly", ("Cardiomegaly",), ()),
    ("O", r"mediastinal widening", ("Enlarged Cardiomediastinum",), ()),
    ("O", rf"(?:rib )?fractures?|acute (?:bony|bone|osseous) {_ABNORMALITY}", ("Fracture",), ()),
    (
        "O",
        rf"(?:acute|active)(?: (?:cardiopulmonary|pulmonary|intrathoracic))? {_ABNORMALITY}",
        ("verdict",),
        (*LUNGS, *PLEURA, "Fracture", "Enlarged Cardiomediastinum"),
    ),
    # A: a part of the chest
    ("A", rf"cardiomediastinal{_OUTLINE}", ("Cardiomegaly", "Enlarged Cardiomediastinum"), ()),
    ("A", rf"(?:heart|cardiac){_OUTLINE}", ("Cardiomegaly",), ()),
    ("A", rf"mediastin(?:um|al){_OUTLINE}", ("Enlarged Cardiomediastinum",), ()),
    ("A", rf"hilar?{_OUTLINE}", ("Hilar Enlargement",), ()),
    ("A", r"(?:thoracic )?aorta|aortic contours?", ("Tortuous Aorta",), ("Aortic Calcification",)),
    ("A", r"(?:pulmonary )?(?:vasculature|vascularity)", ("vessels",), ("Edema",)),
    ("A", r"trachea", ("Tracheal Deviation",), ()),
    ("A", r"lung volumes", ("Low Volumes",), ("Hyperinflation",)),
    ("A", r"lungs|lung fields", ("lungs",), (*LUNGS, "Granuloma", "Emphysema")),
    ("A", r"pleural (?:spaces|surfaces)|pleura", ("pleura",), PLEURA),
    ("A", rf"{_BONES}(?=.* (?:intact|acute))", ("Fracture",), ()),
    ("A", _BONES, ("Fracture",), ("Spondylosis", "Scoliosis", "Sternotomy")),
    # N: that it is normal
    (
        "N",
        rf"{_WELL}(?:expanded|inflated|aerated)",
        ("Low Volumes",),
        ("Hyperinflation", "Pneumothorax", "Atelectasis"),
    ),
    ("N", r"(?:otherwise )?(?:grossly )?(?:clear|intact|unremarkable|normal)|midline|not enlarged", (), ()),
    ("N", r"within normal limits", (), ()),
    # The rest asserts nothing.
    (
        "q",
        r"focal|large|definite|visible|visualized(?= pneumo| pleural)|suspicious|significant|acute",
        (),
        (),
    ),
    ("q", r"displaced|pulmonary|lung|alveolar|air ?space|areas? of", (), ()),
    (
        "d",
        r"(?:(?:in|for) )?(?:size|contour|caliber|appearance)(?: and (?:contour|configuration))?|bilaterally",
        (),
        (),
    ),
    ("t", r"the|both|visualized", (), ()),
    ("v", r"is|are|appears?", (), ()),
    ("s", r"seen|identified|present|noted", (), ()),
    ("j", r"and|or|,", (), ()),
]
# What the grammar lets through and a radiologist would not sign: a word for another part, and "there is" with a plural.
MISFITS = (
    r"(?:heart|silhouettes?|contours?|mediastinum|vascula\w+) (?:is |are |appears? )?(?:clear|intact|midline)"
    r"|contours? (?:is|are) not enlarged|large focal|there is no .*(?:ces|ions|ies|ings|sses) \."
)
PLAIN_DENIALS = (
    "the heart is normal in size .",
    "the lungs are clear .",
    "there is no pleural effusion .",
    "there is no pneumothorax .",
)
INCONCLUSIVE = "the study is inconclusive ."

# ---- The reason for the examination ----

_REASONS = """
    abdominal abnormal accident acute adenopathy aids altered amyloid anemia aneurysm angina aortic arrest arrhythmia
    ascites aspiration assault asthma atelectasis atrial back biopsy bleed blood breast breath breathing bronchiectasis
    bronchitis bronchoscopy burn bypass cabg cad cancer carcinoma cardiac cardiomegaly cardiomyopathy catheter central
    chemotherapy chest chf chills chronic cirrhosis clearance collapse collision confusion congestion congestive
    consolidation copd coronary cough covid crackles crash cystic decreased defibrillator dehydration desaturation
    diabetes dialysis difficulty discomfort disease dissection distress dizziness drain drainage dysphagia dyspnea edema
    effusion effusions embolism emphysema empyema endotracheal epigastric esrd ett exacerbation exertion exposure
    extubation failure fall fatigue feeding fever fevers fibrillation fibrosis fluid foreign fracture fractures gunshot
    headache heart hemoptysis hemothorax hernia hiv hypertension hypotension hypoxemia hypoxia immunosuppressed
    infarction infection infiltrate influenza injury insertion interstitial intubated intubation kidney left lethargy
    leukemia leukocytosis line liver lobectomy loss lung lymphoma malaise malignancy mass melanoma mental metastases
    metastatic mva mvc myocardial nasogastric nausea neutropenia neutropenic ng no nodule nodules numbness obesity
    opacity orthopnea overdose overload oxygen pacemaker pain palpitations pancreatitis pericardial picc placement
    pleural pleuritic pna pneumonia pneumothorax port positive postop postoperative ppd pregnant preop preoperative
    pressure productive ptx pulmonary radiation rales removal renal resection respiratory rhonchi rib ribs right routine
    sarcoid sarcoidosis screening seizure sepsis shock shortness shoulder sickle smoker smoking sob sputum stab
    sternotomy stridor stroke surgery sweats swelling syncope tachycardia tachypnea tb tenderness thoracentesis
    thoracotomy tightness tobacco tracheostomy transplant trauma tube tuberculosis tumor unresponsive valve ventilator
    vomiting weakness weight wheeze wheezing without wound
"""
REASONS = frozenset(_REASONS.split())
