"""The rule labeler's vocabulary, as regular expressions over lower-case words joined by single spaces.

Punctuation and hyphens are gone by then. Each pattern matches whole words, and the leftmost match wins.
"""

# Phrases that state an observation by themselves.
FINDINGS = {
    "Cardiomegaly": r"cardiomegaly",
    "Lung Opacity": (
        r"opaci\w+|infiltrat\w+|scar(?:s|ring)?|air ?space (?:disease|process)|ground ?glass|haziness"
        r"|interstitial (?:markings?|prominence|pattern|abnormalit\w+|changes?|(?:lung )?disease|thickening)"
        r"|(?:increased?|prominent|coarse\w*)(?: in)?(?: \w+)? (?:lung|bronchovascular|reticular) markings"
        r"|reticular (?:markings|pattern)|reticulation|(?:patchy|hazy|streaky) densit\w+"
    ),
    "Lung Lesion": (
        r"nodul(?:es?|arity)|nodular(?=(?: \w+){0,2} (?:densit|opaci))|mass(?:es|like)?|tumou?rs?|neoplasms?|carcinoma"
        r"|metastas[ei]s|metastatic disease|(?:cavitary|lung|pulmonary|spiculated) lesions?"
    ),
    "Edema": r"o?edema|heart failure|chf|(?:fluid|volume) overload",
    "Consolidation": r"consolidat\w+",
    "Pneumonia": r"pneumonias?|bronchopneumonia|infections?|infectious",
    "Atelectasis": r"atelecta\w+|collapsed?",
    "Pneumothorax": r"pneumothora\w+|hydropneumothorax|ptx|pleural air",
    "Pleural Effusion": r"(?:pleural )?effusions?|pleural fluid|hydrothorax",
    "Pleural Other": (
        r"(?:pleural|pleuro ?parenchymal|pleural ?parenchymal) (?:thickening|scar\w*|plaques?|calcifications?)"
        r"|fibrosis|fibrothorax"
    ),
    "Fracture": r"fractur\w+",
    "Support Devices": (
        r"tubes?|catheters?|picc(?: line)?|pace ?makers?|pacers?|a?icd|defibrillator|port ?a ?cath|mediport|port|ett|ngt"
        r"|(?:central|venous|jugular|ij|subclavian|arterial|dialysis|support|monitoring) (?:lines?|devices?|sheath)"
        r"|lines(?= and tubes)|tracheostomy|drains?|pigtail|swan ?ganz|dobb?hoff|stents?|balloon pump|lvad"
        r"|(?:pacing|ventricular|atrial) (?:leads?|wires?|device)"
    ),
}

# Congestion may or may not have become edema.
CONGESTION = r"(?:vascular|venous|pulmonary) (?:congestion|engorgement)"

# Parts that are a finding only by their size, which stands before or after them.
PARTS = {
    "Cardiomegaly": r"heart|cardiac(?= (?:sil|size|contour|shadow|enlarge|and ))",
    "Enlarged Cardiomediastinum": r"(?:cardio ?)?mediastin(?:um|al)(?! (?:lymph|node|adenop|mass|clip|shift|drain|fat))",
}
_LARGE = r"enlarged|enlargement|widened|widening|wide|large|prominent|prominence|borderline|increased(?= in size)"
_NORMAL = r"normal|unremarkable"
_ELSEWHERE = r"(?:of )?(?:the )?(?:\w+ )?(?:pulmonary|aort\w+|hil\w+|interstit\w+|vascul\w+|effusions?|hiatal|lymph)"
SIZE_BEFORE = (
    rf"(?<!is )(?<!are )\b(?:(?P<large>{_LARGE}|increase in)(?: (?:of|the|size|upper|superior|right|left))*"
    rf"|(?:{_NORMAL})(?: (?:of|the|sized?|appear\w+|stable|heart|cardiac|silhouette|and))*) $"
)
SIZE_AFTER = (
    r"(?: (?!with |but |there |no |aorta is )\w+){0,10}? "
    rf"(?:(?P<large>{_LARGE})\b(?! {_ELSEWHERE}\b(?! \w+ (?:is|are) ))|(?:{_NORMAL})\b)"
)

CLEAR_LUNGS = (
    r"(?:lungs?|lung fields)(?: (?:are|is|appears?|remains?|well|normally|grossly|both|and|\w*expanded|\w*inflated"
    r"|aerated))* clear(?! (?:of|except|aside|apart|other|with|but))|clear lungs?"
)

_SEEN = r"(?:seen|identified|present|visuali[sz]ed|visible|evident|appreciated|apparent|noted|demonstrated|detected)"
_IS = r"(?:is|are|was|were|has|have)(?: (?:been|now|since|also|completely|essentially))*"

# What changes the status of findings nearby. At any one word the earlier entry wins.
CUES = {
    # Phrases that look like a finding or a cue and are neither.
    "ignore": (
        r"pericardial (?:effusions?|fluid)|(?:joint|shoulder) effusions?|mass effect|(?:soft tissue|subcutaneous) edema"
        r"|(?:vertebral(?: body)?|compression) collapse|granulomatous infection|cystic fibrosis|heart borders?"
        r"|(?:consistent|compatible|associated) with|side port|(?:with )?(?:and|or) without|and ?or(?= no )"
        rf"|not (?:\w+ )?{_SEEN} (?:previously|(?:on|in) (?:the )?(?:prior|previous|comparison|lateral|frontal))"
        rf"|not (?:as )?well {_SEEN}|(?:partial|near|incomplete|almost)\w*(?: complete\w*)? (?:resolution|resolved)"
    ),
    # These end the reach of earlier cues. "No change in the effusion" states the effusion.
    "stop": (
        r"but|however|although|though|except|aside from|apart from|other than|besides|whereas|while|with|which"
        r"|there (?:is|are|has|have|remains?)|and the|findings(?= (?:are|is) )|impression"
        r"|(?:no|not|without)(?: \w+){0,3} (?:changed?|changes in|increased?(?= in)|decrease|improvement|worsening(?= of)"
        r"|progression)"
    ),
    "denies_previous": (
        rf"(?:not|no longer) (?:\w+ly )?{_SEEN}|{_IS} (?:resolved|removed|cleared|absent|discontinued|ruled out|excluded)"
        r"|(?:resolved|removed|absent|removal|unlikely)$|(?:is|are) unlikely"
    ),
    "hedges_previous": (
        r"(?:cannot|can not|not)(?: (?:be|\w+ly))* (?:excluded|ruled out)|(?:should|must|could|may) (?:also )?be considered"
        rf"|{_IS} (?:possible|suspected|questioned|a (?:possibility|consideration)|(?:difficult|hard) to exclude)"
        r"|(?:may|might|could) (?:also )?be present|in the (?:appropriate|correct|right|proper) clinical"
    ),
    "hedges": (
        r"(?:it is )?(?:possibl[ey]|(?:difficult|hard|impossible) to (?:\w+ly )?exclude)|possibility|may|might|could"
        r"|(?:cannot|can not|not) (?:\w+ly )?(?:exclude|rule out)|question\w*|equivocal|differential|rule out|if"
        r"|(?:evaluat|assess|correlat)\w+(?: \w+)? for|history of|presum\w+|perhaps"
    ),
    # Unlike a hedge, these leave a denial standing: "no opacity to suggest pneumonia".
    "suggests": r"suggest\w*|suspicious for|suspicion|suspect\w*|concern\w*|worrisome|favor\w*",
    "denies": (
        r"no|without|nor|neither|negative for|(?:free|clear|absence|resolution|removal|clearing) of|resolved|rather than"
        r"|not (?:\w+ly )?(?:see|show|demonstrate|reveal|identify|suggest\w*|represent|have|typical|consistent with)"
    ),
    "either": r"or|versus|vs",
}

# Straight after a finding, these open a new statement whose comma may have been cleaned away: "no edema mild opacity".
NEW_STATEMENT = r" (?:and )?(?:mild|minimal|small|moderate|trace|stable|unchanged|persistent|low|probable)\b"

# What narrows a denial. "No large effusion" leaves room for a small one, and "no new opacity" for an old one.
QUALIFIERS = {
    "left": r"left",
    "right": r"right",
    "upper": r"upper|apical|apex|apices",
    "lower": r"lower|\w*basilar|\w*basal|bases?",
    "large": r"large\w*|significant|sizeable|sizable|substantial|overt|frank|severe|tension",
    "acute": r"acute\w*|new|active",
    "displaced": r"displaced",
    "suspicious": r"suspicious|worrisome|noncalcified",
    "mass": r"mass(?:es)?",
    "nodule": r"nodul\w+",
    "interstitial": r"interstitial",
    "alveolar": r"alveolar",
    "rib": r"ribs?",
    "focal": r"focal|air ?space|infiltrat\w+|lobar|confluent",
}
BOTH_SIDES = r"bilateral\w*|bibas\w+|both"
NOT_FOCAL = r"diffuse\w*|interstitial|markings?|scar\w*|chronic|linear|streaky"
# A denial with one of these concedes what the report states elsewhere.
THE_REST = r"other|otherwise|additional|further|remain(?:ing|der)|rest|elsewhere"
