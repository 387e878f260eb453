"""The rule labeler's vocabulary, as regular expressions over lower-case words joined by single spaces.

Punctuation and hyphens are gone by then, and shorthand is spelt out. Each pattern matches whole words.
"""

_SPELT_OUT = {
    "or": ["/", ""],
    "and": ["&"],
    "query": ["?"],
    "with": ["w/"],
    "without": ["w/o", "w/out", "wo"],
    "status post": ["s/p"],
    "rule out": ["r/o"],
    "history of": ["h/o", "hx"],
    "consistent with": ["c/w"],
    "concerning for": ["c/f"],
    "evidence of": ["e/o"],
    "none": ["n/a"],
    "no": ["nil"],
    "is not": ["isnt"],
    "negative": ["neg"],
    "possible": ["poss"],
    "probable": ["prob"],
    "suspected": ["susp"],
    "normal": ["wnl", "nad", "nl", "nml"],
    "left": ["l", "lt"],
    "right": ["r", "rt"],
    "bilateral": ["b/l", "bilat"],
    "right upper lobe": ["rul"],
    "right middle lobe": ["rml"],
    "right lower lobe": ["rll"],
    "left upper lobe": ["lul"],
    "left lower lobe": ["lll"],
    "pneumothorax": ["ptx", "pntx", "pnx"],
    "pneumonia": ["pna"],
    "atelectasis": ["atx", "atel", "atelect"],
    "fracture": ["fx", "fxs"],
    "effusion": ["eff", "effs"],
    "consolidation": ["consol"],
    "cardiomegaly": ["cmg"],
    "opacity": ["ggo", "ggos"],
    "metastases": ["mets"],
    "catheter": ["cvc", "cvl", "cath"],
    "tube": ["ett", "ngt", "ogt", "dht", "trach"],
    "pacemaker": ["ppm"],
    "balloon pump": ["iabp"],
    "resolved": ["disappeared", "vanished", "gone", "resorbed", "reabsorbed"],
    "resolution": ["disappearance"],
}
SHORTHAND = {short: words for words, shorts in _SPELT_OUT.items() for short in shorts}

# R2Gen's cleaning turns "atelectasis/scarring" into one word. These are told apart again.
SLASHED = r"atelectasis|scarring|scar|infiltrate|consolidation|pneumonia|effusion|edema|opacity|fibrosis|thickening"

# A hydropneumothorax is a pneumothorax and an effusion.
_FLUID = r"(?:hydro|ha?emo|ha?emato|pyo|chylo) ?"
AIR_AND_FLUID = rf"(?:{_FLUID}pneumo|pneumo ?{_FLUID})thora\w+"

# A calcified nodule is a healed granuloma, and no lesion.
_NODULE = r"(?:nodules?|nodular (?:densit|opaci|shado)\w+)"
_WHERE = r"(?:left|right|bilateral|upper|mid\w*|lower|lobe|lung|pulmonary|\w*bas(?:e|al|ilar)|apical|apex|\w*hilar)"
_CALCIFIED = (
    rf"(?<!non )(?<!not )(?<!partly )(?<!partially )(?<!eccentrically )calcifi(?:ed|c)"
    rf"(?: (?:{_WHERE}|small|tiny|benign|density|subpleural|peripheral|granulomatous|\d+|\d*[cm]m)){{0,6}} {_NODULE}"
    rf"|{_NODULE}(?: (?:in|at|the|{_WHERE})){{0,6}}(?: which| that)? (?:is|are|appears?)(?: densely)? calcified"
    rf"|{_NODULE} calcified(?= in\b| at\b|$)"
)

# A shadow is an opacity, unless it is cast by something that belongs there.
_CASTS_SHADOW = (
    "heart|cardiac|cardiovascular|cardiothymic|thymic|cardiomediastinal|mediastinal|mediastinum|hilar|hilum|aorta"
    "|aortic|knob|knuckle|artery|arterial|vascular|bronchovascular|vessel|tracheal|air|gas|gastric|bowel|liver|hepatic"
    "|splenic|renal|psoas|diaphragm|diaphragmatic|hemidiaphragm|nipple|breast|mammary|pectoral|muscle|tissue|skin|fold"
    "|skinfold|fat|pad|rib|bone|bony|osseous|scapula|scapular|clavicle|clavicular|companion|composite|summation|hair"
    "|clothing|button|metallic|implant|pacemaker|tube|catheter|normal"
)
_SHADOW = (
    "(?=shadow)" + "".join(rf"(?<!\b{name} )" for name in _CASTS_SHADOW.split("|")) + r"shadow(?:s|ing)?"
    rf"(?! (?:of|from|cast by|due to)(?: \w+){{0,2}} (?:{_CASTS_SHADOW})s?\b|(?: \w+){{0,12}} nipples?\b"
    r"| (?:is|are|appears?) (?:within )?(?:normal|unremarkable))"
    r"|soft tissue shadow\w*(?= in(?: \w+){1,3} (?:lobe|zone|lung))"
)

# Phrases that state an observation by themselves.
FINDINGS = {
    "Enlarged Cardiomediastinum": r"mediastinal (?:mass|(?:lymph)?adenopathy|fullness|convexity|hematoma)",
    "Cardiomegaly": r"cardiomegaly",
    "Lung Opacity": (
        r"opaci\w+|infiltrat\w+|scar(?:s|ring)?|air ?space (?:disease|process|shadow\w*)|ground ?glass"
        r"|interstitial (?:markings?|pattern|abnormalit\w+|changes?|lung (?:disease|markings))"
        r"|(?:increased?|prominent|coarse\w*)(?: in)?(?: \w+)? (?:lung|bronchovascular|reticular) markings"
        rf"|reticular (?:markings|pattern)|reticulation|increased density|{_SHADOW}"
    ),
    "Lung Lesion": (
        r"nodul(?:es?|arity)|nodular(?: \w+){0,3}? (?:densit|opaci|shado)\w+|mass(?:es|like)?|tumou?rs?|neoplasms?"
        r"|carcinoma|cavity(?<!chest cavity)(?<!thoracic cavity)|metastas[ei]s|metastatic disease"
        r"|fibronodular(?! pleural)|(?:cavitary|lung|pulmonary|spiculated) lesions?"
    ),
    "Edema": r"o?edema|(?:heart|cardiac) failure|chf|(?:fluid|volume) overload",
    "Consolidation": r"consolidat\w+",
    "Pneumonia": r"pneumonias?|bronchopneumonia|infections?|infectious",
    "Atelectasis": r"atelecta\w+|collapsed?",
    "Pneumothorax": rf"{AIR_AND_FLUID}|pneumothora\w+|pneumo(?! mediast| peri)|pleural air",
    "Pleural Effusion": rf"(?:pleural )?effusions?|pleural fluid|{_FLUID}thora(?:x|ces)",
    "Pleural Other": (
        r"(?:pleural|pleuro ?parenchymal|pleural ?parenchymal) (?:thickening(?: or scar\w*)?|scar\w*)"
        r"|fissural thickening|(?<!cystic )fibrosis|fibrothorax"
    ),
    "Fracture": r"fractur\w+",
    "Support Devices": (
        r"tubes?|catheters?|picc(?: line)?|pace ?makers?|pacers?|a?icd|defibrillator|portacath|mediport|port"
        r"|intubat(?:ed|ion)|[no]g(?= in\b)"
        r"|(?:central|venous|jugular|ij|subclavian|arterial|dialysis|support|monitoring) (?:lines?|sheath)"
        r"|lines(?= (?:and |or )?(?:tubes|devices))|tracheostomy|drains?|pigtail|swan ?ganz|dobb?hoff|balloon pump|lvad"
        r"|(?:pacing|ventricular|atrial) (?:leads?|wires?)|devices?|stimulator|cannula|hardware|screws?"
        r"|valve prosthesis|prosthetic(?: \w+)? valve|coils|(?<!scapular )tips?(?! of the (?:scapula|rib))"
    ),
}

# Findings that are none of the 14. They get no label, but a report can put them in the wrong place.
UNLABELLED = {
    "granuloma": r"granulomas?|granulomata",
    "blunting": r"blunt(?:ed|ing)",
    "elevation": r"elevat(?:ed|ion)(?!(?: of| the)* (?:cardio ?thoracic|ctr?\b))|eventration",
    "clips": r"clips?|sutures?|staples?",
}

# Congestion may or may not have become edema.
CONGESTION = r"(?:vascular|venous|pulmonary) (?:congestion|engorgement)"

# Parts that are a finding only by their size, which stands before or after them.
RATIO = r"(?:cardio ?thoracic|cardiac thoracic|ct|c or t) (?:ratio|index)|ctr"
PARTS = {
    "Cardiomegaly": (
        rf"{RATIO}|heart(?! rate| pressure)|cardiac(?= (?:sil|size|contour|shadow|outline|enlarge|and |mediast|hilar))"
    ),
    "Enlarged Cardiomediastinum": (
        r"(?:cardio ?)?mediastin(?:um|al)(?! (?:and hilar )?(?:lymph|node|adenop|clip|shift|drain|fat))"
    ),
}
_LARGE = (
    r"(?<!previously )(?:enlarged|enlargement|widened|widening|wide|large|prominent|prominence|borderline"
    r"|increased(?= in size|$))"
)
_RAISED = r"increased|raised|elevated|high|abnormal|(?:above|exceeds|(?:great|high)er than)(?: \w+){0,4}? normal"
_NORMAL = r"normal|unremarkable"
_ELSEWHERE = r"(?:of )?(?:the )?(?:\w+ )?(?:pulm|aort|hil|interstit|vascul|pleur|effus|hernia|lymph|mass|opac|pneum)\w*"
_NEXT_SUBJECT = (
    r"with |but the |there |no |aorta is |(?:stable|unchanged) (?:and )?(?:the )?(?:heart|cardi|mediast|aort|lung|hil)"
)
SIZE_BEFORE = (
    rf"(?:(?<=there is )|(?<!is )(?<!are ))\b"
    rf"(?:(?P<large>{_LARGE}|increase in|{_RAISED}|elevation of)"
    r"(?: (?:of|the|size|upper|superior|right|left|cardiac and))*"
    rf"|(?:{_NORMAL})(?: (?:of|the|sized?|appear\w+|stable|heart|cardiac|silhouette|configuration|and))*) $"
)
SIZE_AFTER = (
    rf"(?: (?!{_NEXT_SUBJECT})\w+){{0,10}}? "
    # In "heart size stable, enlarged pulmonary arteries" the size is another part's. After a verb it is not.
    rf"(?:(?P<large>(?:is|are|appears?|remains?)(?: \w+ly| again| still)* (?:{_LARGE})|(?:{_LARGE})(?! {_ELSEWHERE}\b)"
    r"|(?:(?<=ratio )|(?<=index )|(?<=ctr )|(?<=heart size )|(?<=cardiac size ))"
    rf"(?:(?:is|has|appears|remains|measures|not|now|still|again|of|at|ctr|\w+ly|\d+) )*"
    rf"(?:{_RAISED})(?! {_ELSEWHERE}\b))"
    rf"|{_NORMAL})\b"
)

SECOND_SIZE = (
    rf"(?: in size)?(?: and| but)?(?: is)?(?: \w+ly)? (?:(?P<large>(?<!previously )enlarged)|{_NORMAL})(?: in size|$)"
)
# The value after a cardiothoracic ratio, in the text as it is written: 0.58, > 50% or 17/30.
RATIO_VALUE = (
    r"(?:[^\w>]|ctr|is|was|of|at|about|measur\w+|calculated|estimated|now|stable|unchanged|\w+ly|approx|less|below"
    r"|under|than|(?P<over>>|greater|more|above|over|exceed\w+))*?"
    r"(?<![.\d])(?P<value>\d*\.?\d+)(?: ?[/:] ?(?P<of>[1-9]\d+(?:\.\d+)?))?"
)

CLEAR_LUNGS = (
    r"(?:lungs?|lung (?:fields|parenchyma))(?: (?:are|is|appears?|remains?|well|\w+ly|both|and|but|again|now|hyper"
    r"|\w*expanded|\w*inflated|\w*aerated|pleural spaces?))* clear"
    r"(?! (?:of|except|aside|apart|other|save|besides|with(?! no\b| normal)|but|air ?space)\b)|clear(?: \w+ed)? lungs?"
)

_SEEN = r"(?:seen|identified|present|visuali[sz]ed|visible|evident|appreciated|apparent|noted|demonstrated|detected)"
GOES_AWAY = r"resol(?:ved|ution)|remov(?:ed|al)|clear(?:ed|ing)|regress\w+|\w+sor(?:bed|ption)|subsided|drained"
_WHOLLY = r"completely|entirely|fully|totally|spontaneously|subsequently"
_IS = rf"(?:is|are|was|were|has|have|would be)(?: (?:been|now|since|also|both|essentially|{_WHOLLY}))*"

# What changes the status of findings nearby. At any one word the earlier entry wins.
CUES = {
    # Phrases that look like a finding or a cue and are neither.
    "ignore": (
        rf"{_CALCIFIED}|(?:pneumothorax|pneumonia|infection|fracture) (?:risk|precautions|prophylaxis|vaccin\w+)"
        r"|pericardial (?:effusions?|fluid)|(?:joint|shoulder) effusions?|mass effect"
        r"|(?:soft tissue|subcutaneous) edema"
        r"|(?:vertebral(?: body)?|compression) collapse|granulomatous infection|heart borders?|breast mass"
        r"|fractur\w+(?: \w+){0,5} (?:sternotomy|sternal wires?)|wires? (?:is |are )?fractur\w+"
        r"|(?:consistent|compatible) with(?: (?:the|a|patient ?s|known|history of))*|side port|with (?:and|or) without"
        r"|gram negative|normal interstitial \w+|no(?: \w+){0,2} increase in(?: the)? (?:heart|cardi\w+|ctr)"
        # "Gone up", and an outline that has disappeared.
        rf"|(?:{_IS} )?resolved (?:up|down|on to|from(?=(?: \w+){{1,3}} to\b))"
        r"|resolution of(?=(?: \w+){0,3} (?:(?:lung|vascular) markings|border|outline|\w*diaphragm))"
        rf"|not (?:\w+ )?{_SEEN} (?:previously|(?:on|in) (?:the )?(?:prior|previous|comparison|lateral|frontal))"
        rf"|not (?:as )?well {_SEEN}"
        r"|(?:part|near|incomplete|almost|largely|mostly|mainly|all but|somewhat|slight|slow|ongoing|continu"
        rf"|further|delayed|non)\w*(?: (?:complete|interval|{_WHOLLY}))? (?:{GOES_AWAY})"
    ),
    # These end the reach of earlier cues. "No change in the effusion" states the effusion.
    "stop": (
        r"but|however|although|though|except|aside from|apart from|other than|besides|whereas|while|with|which"
        r"|there (?:is|are|has|have|remains?)(?! not)|and the|findings(?= (?:are|is) )|impression"
        r"|yet|only|just|there s|positive for"
        r"|after|following|status post|despite|in the setting of|post(?=(?: \w+){1,2} (?:insertion|placement)$)"
        # "No growth of the nodule" and "no cavity within the mass" take the finding for granted.
        r"|(?:since|within|around|adjacent to|(?:growth|enlargement|displacement|migration|kinking) of) the"
        r"(?=(?: (?:known|left|right|lung|rib|chest|pleural))*"
        r" (?:pneumothorax|effusion|consolidation|nodule|mass|fracture|tube|catheter))"
        r"|and(?=(?: \w+){1,3} (?:persists?|(?:is|are) (?:unchanged|stable|smaller|larger|improved))\b)"
        r"|given the|because of|owing to"
        # What has not gone is still there.
        r"|(?:no|not|never|without|(?:lack|absence|failure) of)"
        r"(?: (?:evidence|signs?|of|interval|significant|appreciable|complete|definite|full|further|any|radio\w+"
        rf"|substantial|been|yet|quite|shown?|\w+ly))* (?:{GOES_AWAY}|reduction)"
        r"|(?:no|not|without)(?: \w+){0,3} (?:changed?|changes in|increased?(?= in)|decrease|improvement"
        r"|worsening(?= of)|progression)"
    ),
    "denies_previous": (
        rf"(?:not|no longer) (?:\w+ly )?{_SEEN}|no longer (?:be {_SEEN}|exists?|there|discernible|demonstrable)"
        rf"|went away|(?:{_WHOLLY}) (?:regressed|subsided|drained|absorbed)|(?:regressed|subsided) (?:{_WHOLLY})"
        rf"|resolved(?= (?:after|following|since|away|{_WHOLLY})\b)"
        rf"|{_IS} (?:resolved|removed|cleared|absent|discontinued|ruled out|excluded|pulled(?! back)|out$)"
        r"|(?:resolved|removed|absent|removal|unlikely|none|no|negative|ruled out|free)$|(?:is|are) unlikely"
    ),
    "hedges_previous": (
        r"(?:cannot|(?:can|could) not|not|to(?= be))(?: (?:be|\w+ly))* (?:excluded|excludable|ruled out)"
        r"|(?:cannot|(?:can|could) not)(?: (?:be|\w+ly))+ (?:assessed|evaluated|confirmed)"
        r"|(?:may|might|can|could|will)(?: \w+ly)? (?:be (?:missed|obscured|occult|hidden)|develop|occur)"
        r"|(?:should|must|could|may) (?:also )?be (?:considered|excluded)"
        rf"|{_IS} (?:possible|less likely|suspected|questioned|a (?:possibility|consideration))"
        rf"|{_IS} (?:difficult|hard) to exclude"
        r"|(?:may|might|could) (?:also )?be present|in the (?:appropriate|correct|right|proper) clinical \w+$"
        r"|(?:less likely|possible|suspected)$"
    ),
    "hedges": (
        r"(?:it is )?(?:possibl[ey]|(?:difficult|hard|impossible) to (?:\w+ly )?exclude)|possibility|may|might|could"
        r"|(?:cannot|can not|not) (?:\w+ly )?(?:exclude|rule out)|question\w*|query|equivocal|differential|rule out|if"
        r"|(?:eval|assess|correlat)\w*(?: \w+)? for|history of|presum\w+|perhaps|less likely|to exclude"
        r"|exclusion of|ruling out|(?:cannot|can not|unable to) (?:comment on|confirm|assess|evaluate)"
        r"|limit\w* (?:the )?(?:evaluation|assessment|detection|sensitivity) (?:for|of(?! the))"
        r"|doubt\w*|insensitive (?:for|to)|over(?= pneumonia)"
    ),
    # What may come to be is not said to be there, or to be absent.
    "foresees": (
        r"(?:risks?|danger|prevention|prophylaxis) (?:factors? )?(?:of|for|against|that|includ\w+|such as)"
        r"|potential for|to (?:prevent|avoid)|(?:predispos|prone|susceptib)\w*(?: \w+){0,2} to"
        r"|(?:monitor|watch|observe|screen)\w*(?: \w+ly)? for|family history"
    ),
    # Unlike a hedge, these leave a denial standing: "no opacity concerning for pneumonia".
    "suspects": r"suspicious for|suspicion|suspect\w*|concern\w*|worrisome",
    "denies": (
        r"(?:no|without|negative|denies)(?: (?:a|any|known|prior|past|previous|recent|significant|\w+al|\w+ed))*"
        r" (?:history|question|possibility)"
        r"|no|without|nor|neither|negatives?|absent|free from|fail(?:s|ed)? to (?:show|demonstrate|reveal)"
        r"|(?:free|clear|devoid|absence|lack|resolution|removal|clearing|complete (?:regression|re\w*sorption)) of"
        r"|resolved|rather than|clear(?= (?:focal )?air ?space)|unlikely(?: to \w+)?"
        r"|there (?:is|are|was|were) not|not(?= (?:a|an|any|pneumonia|o?edema|intubated)\b)"
        r"|not (?:\w+ly )?(?:see|show|demonstrate|reveal|identify|find|look like|detect|appreciate|appear to be"
        r"|suggest\w*|represent|have|due to|consistent with)"
    ),
    "either": r"or|andor|versus|vs",
}

# From here on, resolution or removal is only hoped for: "follow-up to ensure resolution of the pneumonia".
AWAITS = (
    r"\b(?:to (?:ensure|assure|document|confirm|verify|assess|evaluate|check|monitor|demonstrate|establish|prove)"
    r"|until|once|whether|pending|await\w*|expect|recommend|advise|suggest(?= removal)|consider|should|must|needs? to"
    r"|(?:for|to|(?:repeat|follow ?up)(?: \w+){0,5} (?:after|following))(?=(?: \w+)? (?:resolution|clearing|removal))"
    r"|(?=(?:resolution|removal) of(?: \w+){1,6} (?:should|(?:is|are) (?:recommended|advised|suggested|expected))))\b"
)
# A title that denies the list under it.
DENIES_LIST = (
    r"(?:(?:the|following|findings?|is|are|were|pertinent) )*"
    rf"(?:(?:not|none) (?:\w+ly )?(?:{_SEEN}|found|observed)|ruled out|excluded|resolved|removed|absent|negatives?|no"
    r"|none of the following)(?: findings| are \w+| today| on \w+ \w+)?:"
)

# These open a new statement, even where its comma has been cleaned away: "no edema mild opacity".
NEW_STATEMENT = (
    r" (?:and )?(?:a )?(?:mild|minimal|small|moderate|trace|tiny|stable|unchanged|persistent|residual|low|probable"
    r"|likely(?! (?:to|due|from|re)\w*)|bibas\w+|(?:left|right) (?:lower|upper|middle|bas\w+))\b(?! or\b)"
)
# A denied list names its findings barely. One that has a place, a size or a verb of its own is being stated.
DESCRIBED = (
    r"\b(?:left|right|bilateral\w*|bibas\w+|both|bas(?:es?|al|ilar)|apical|retrocardiac|lingular?"
    r"|larger?|small(?:er)?|mild|moderate|trace|severe|marked|massive|gross|huge|subtle|slight|minor|some|[cm]m"
    r"|extensive|diffuse|widespread|patchy|dense|hazy|streaky|linear|loculated|layering|calcified|multi\w+|enlarged"
    r"|new|old|healed|chronic|develop\w+|\w*creas(?:ed|ing)|worse\w*|improv\w+|stable|unchanged|persist\w+|remains?"
    r"|recurr\w+|re ?accumulat\w+|residual|unresolved|enlarging|growing|expanding|evolving|early|long ?standing"
    r"|tiny|minimal|big|partial|complete|solitary|single|two|several|numerous|few|scattered|spiculated|round\w*"
    r"|subsegmental|plate ?like|discoid|dependent|compressive|subpulmonic|malignant|parapneumonic|iatrogenic"
    r"|unilateral|perihilar|(?:upper|middle|lower) lobe|^an?"
    r"|known|ongoing|continued|similar|progressive|redemonstrated|resolving|as before|also"
    rf"|again|still|has|have|(?:is|are)(?! {_SEEN}))\b"
)
# What shows a list to go on. This one and the next are matched with their commas.
LIST_GOES_ON = r"\bn?or\b|^large (?:pleural )?\w+,(?:pleural )?(?:pneumothorax|effusion)\b"
GONE = (
    r" (?:now )?(?:resolved|removed|removal|withdrawn|absent|unlikely|none|negative(?! for)|ruled out|excluded"
    r"|n(?![ -]g)|no(?=,))\b"
    r"|(?:(?<=engorgement)|(?<=congestion)|(?<=markings)|(?<=pattern))(?: (?:is|are|appears?|remains?|\w+ly))*"
    rf" (?:within (?:the )?(?:limits of )?normal|(?:{_NORMAL})(?! \w))"
)
HAS_GONE = rf" (?:{_IS} )?resolved\b"
# What follows the name of a field in a form. `no` may be the start of a statement about something else.
ANSWERS = {
    "yes": r"yes|y|present|positive|(?:no|not|without)(?: \w+){0,2} (?:changed?|increased?|decreased?|resol\w+)",
    "absent": r"none|absent|false|denied|n(?! g)|f|0(?! \d)|negative(?! for)|resolved|removed"
    r"|not(?! (?:\w+ )?(?:excluded|ruled))",
    "no": r"(?:there (?:is|are) )?no|negative|without|(?:the )?(?:lungs (?:are )?)?clear|(?:within )?normal"
    r"|unremarkable|intact",
    "maybe": r"possibl[ey]|questionable|equivocal|indeterminate|uncertain|suspected|cannot|not",
}

# What narrows a denial, besides a place. "No large effusion" leaves room for a small one.
QUALIFIERS = {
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
    # The others describe a statement, or make a denial concede what the report states elsewhere.
    "not_focal": r"diffuse\w*|markings?|scar\w*|linear|streaky|band ?like",
    "old": r"old|chronic|remote|healed|healing|indeterminate|stable|unchanged",
    "rest": r"other|otherwise|additional|further|remain(?:ing|der)|rest|elsewhere|except|aside|apart",
    "hidden": r"xxxx",  # IU's de-identification took out such words as "new"
}

# These narrow every denial that follows in the sentence, as in "no new opacity or effusion".
NARROWS_ALL = r"\b(?:new|other|otherwise|additional|except|aside|apart)\b"

# What a report says of the study as a whole.
_NO_ACUTE = r"(?:no|without|negative for)(?: \w+){0,3} (?:acute|active)"
VERDICTS = {
    "normal_bones": rf"{_NO_ACUTE} (?:bon[ey]|osseous|skeletal) (?:abnormalit\w+|findings?|injury)"
    r"|(?:bones|(?:bony|osseous|skeletal) (?:structures|thorax))(?: (?!fractur|with )\w+){0,8}?"
    rf" (?:intact|normal|unremarkable|{_NO_ACUTE} (?:abnormalit\w+|findings?))",
    "clear_pleura": r"pleural spaces(?: are| appear| \w+ly)* (?:clear|normal|unremarkable)",
    "no_acute": rf"{_NO_ACUTE}(?: (?:cardio\w*|pulmonary|cardiac|or|and|\w*thoracic|radiographic|chest|lung|bony|bone"
    r"|osseous|skeletal))* (?:abnormalit\w+|disease|process|findings?)",
    "normal": r"(?:normal|negative|unremarkable) (?:chest(?! wall)|study|exam\w*|radiographs?|cxr)"
    r"|(?:chest(?: x ray| radiograph)?|study|exam\w*) (?:is )?(?:within )?(?:normal|unremarkable)|^no abnormalit\w+",
}
OUTSIDE_THE_CHEST = r"bon[ey]|osseous|skelet|spine|soft tissue|abdom"

# A sentence that names no finding still places something, unless it has one of these.
NOTHING_WRONG = (
    r"\b(?:no|not|without|clear|normal\w*|unremarkable|intact|sharp|symmetric\w*|\w*(?:expand|inflat|aerat)ed"
    r"|views?)\b"
)

# The side, zone and size of a fact. `ignore` takes the words that describe something else.
_ZONE = r"(?= (?:(?:and|or|to|left|right|upper|mid|middle|lower) )*(?:lobes?|lungs?|zones?|fields?))"
_SIZES = {
    "small": r"small|tiny|trace|minimal(?:ly)?|mild(?:ly)?|slight(?:ly)?|minor|punctate|sub ?centimet\w+",
    "moderate": r"moderate(?:ly)?|medium",
    "large": r"large|severe(?:ly)?|marked(?:ly)?|massive(?:ly)?|extensive|huge",
}
DETAILS = {
    "side": {
        "ignore": r"(?:left|right) (?:atri|ventric|heart|main|brachioceph|innominate|pulmonary arter|upper quad)\w*"
        r"|to the (?:left|right)(?! (?:upper|mid|lower|lung|bas|ap|hil))|(?:left|right)(?: \w+)? (?:shift|decubitus)"
        r"|previously bilateral",
        "both": r"bilateral\w*|bibas\w+|biapical|both(?= (?:\w+ )?(?:lung|lobe|base|side|apic|zone|hemi|costo))"
        r"|bases|apices|each (?:lung|side)",
        "left": r"left|lingular?|retrocardiac",
        "right": r"right|(?<!left )(?<!and )middle(?= lobe)",
    },
    "zone": {
        "upper": rf"upper{_ZONE}|(?:bi)?apical|apex|apices|suprahilar",
        "middle": rf"mid(?:dle)?{_ZONE}|mid(?:lung|zone)s?|lingular?|p(?:eri|ara)hilar",
        "lower": rf"lower{_ZONE}|(?:bi)?bas(?:al|ilar)|bases?|infrahilar|retrocardiac",
    },
    "size": {  # "Small to moderate" is moderate, and "slightly larger" is no size.
        "ignore": rf"(?:{'|'.join(_SIZES.values())})(?: (?:to|or))?(?= (?:moderate|large|severe)(?:ly)?\b)"
        r"|\w+ly (?:larger|smaller|more|less|greater|better|worse\w*|improv\w+|\w\wcreased(?= in\b| since| from|$))"
        r"|(?:small|large) (?:airways?|bowel|bore)|\w+ (?:interval )?(?:improvement|worsening|(?:in|de)crease)",
        **_SIZES,
    },
}
# A size or a measurement, and what stands before or after one that is not the finding's present size.
_SIZE = "|".join(_SIZES.values())
EXTENT = rf"\b(?:(?<!from )(?:{_SIZE}) to (?:{_SIZE})|{_SIZE}|(?:\d\w* |x |by )*(?:\d[\dx]*)?[cm]m)\b"
_ABOUT = r"(?: (?:measur\w+|siz\w+|been|of|at|about|approx\w*|up to|only|very))*"
_CHANGED = r"enlarged|grown|grew|expanded|progressed|\w\wcreased|diminished|reduced|regressed|shrunk|improved|worsened"
FORMER_BEFORE = (
    rf"\b(?:previously|formerly|initially|originally|had|used to be|no longer|(?:prior|previous|former) size){_ABOUT} $"
    rf"|\b(?:(?:{_CHANGED}|resolved|up|down)(?: \w+){{0,4}} from|{EXTENT}.* (?:was|were|measured)){_ABOUT} $"
    rf"|[cm]m\b.* (?:from|versus|vs|compared to|compared with|prior|previous){_ABOUT} $"
)
FORMER_AFTER = (
    r"(?: in size)? (?:(?:previously|before|earlier|formerly|yesterday)"
    r"(?! \w+(?:ed|en)\b| \d| (?:small|moderate|large))"
    r"|(?:on|in|at) (?:the )?(?:prior|previous|last|earlier|(?:19|20)\d\d)|\w+ \w+ ago)\b"
    rf"|.* (?:now|currently|become|(?:{_CHANGED})(?: in size)? to)(?: is| appears)?{_ABOUT} {EXTENT}(?! left| right)"
)
# How much a finding has changed is not its size, though a heart that is slightly enlarged has a small one.
DEGREE = (
    rf"\b(?:\w+ly (?:{_CHANGED}|enlarging|bigger|\w\wcreasing|changed)(?<!increased)|(?:{_CHANGED})(?: in size)? \w+ly"
    r"|\w+ly increased(?!(?: \w+){0,2} (?:markings|opaci|densit|air ?space|interstitial))"
    r"|\w+ (?:interval )?(?:enlargement|growth|expansion|progression|reduction|regression|change(?!s)))\b"
)
# What parts the phrases of a sentence. After one that explains, a finding is where the one before it is.
EXPLAINS = (
    r"represent\w*|reflect\w*|likely|probabl[ey]|possibl[ey]|consistent|compatible|suggest\w*|favor\w*|due|secondary"
    r"|(?:concerning|suspicious|worrisome)(?= for)|associated|adjacent|underlying|superimposed|relate[sd]?|either"
    r"|versus|vs"
)
JOINS = r"and|or|with|without|but|no|which|there|while|whereas|after|following|post|from|causing"
# A phrase that names no finding describes the one before it if it goes on from there ("larger on the left"), and the
# next one if it leads on to it ("patchy right lower lobe and ...").
GOES_ON = (
    r"(?:(?:is|are|seen|noted|now|again|located|mainly|mostly|\w*antly|especially|particularly|more|most|worse|greater"
    r"|larger|prominent|pronounced|evident|may|could|be) )*"
    r"(?:(?:in|at|on|within|over\w*|involving|measur\w+|project\w+) "
    r"|(?:left|right) (?:\w+ ){0,3}(?:than|left|right) | ?$)"
    rf"|(?:is |are )?(?:previously|formerly|was|now|currently){_ABOUT} {EXTENT}(?! left| right)"
)
LEADS_ON = (
    rf"(?<!on the )\b(?:left|right|upper|mid|middle|lower|sided|apical|\w*hilar|\w*bas(?:al|ilar)|bilateral\w*|\d+\w\w"
    rf"|first|second|third|\w{{3,5}}th|[cm]m|{'|'.join(_SIZES.values())}) $"
    r"|^(?:(?!(?:of|in|on|at|over) )\w+ ){1,6}(?:lobes?|lungs?|zones?|bases?|apex|lingula) $"
    r"|^(?:the )?(?:left|right) \d"
)
# The first number of "2 x 3 cm" and then the second, each with its unit.
MEASURE = r"(?<![\d.])(\d*\.?\d+)(?=(?: ?(?:[x\N{MULTIPLICATION SIGN}]|by) ?[\d.]+){0,2}[ -]?([cm])m\b)"

# A field under a finding, matched with its marks: it has one of these names, or nothing but places, sizes and answers.
_NAME = r"(?:side|laterality|location|site|position|zone|lobe|distribution|size|severity|amount|volume|extent|grade)s?"
_PLACE = r"left|right|both|bilateral|upper|mid|middle|lower|apex|apical|bases?|basal|basilar|lobes?|zones?|sided?|lung"
_VALUE = (
    rf"{_PLACE}|{EXTENT}|yes|y|n|present|none|no|not|seen|absent|negative|resolved|possible|clear|normal|on|in|at|the"
)
OTHER_FIELD = (
    r"(?:(?:interval )?change|trend|type|character|appearance|pattern|shape|margins?|number|age|acuity|loculat\w+"
    r"|tension|displace\w+|calcifi\w+|cavitat\w+|(?:prior|previous)(?: size)?):"
)
STATUS_FIELD = r"(?:present|presence|status|seen)[:?]"
FIELD = (
    rf"(?:{_NAME}[:-]|{OTHER_FIELD}|{STATUS_FIELD}|(?:(?:{_PLACE}) )*(?:{_PLACE})[:-](?:{_VALUE})\b)"
    rf"|(?:(?:{_VALUE}|{_NAME})[ :-])*(?:{_VALUE})(?=,| ?$)"
)

# What compares with an earlier study. "Prior surgery", "degenerative change" and "no prior study" do not.
# Exports carry this pattern, so it must be valid in JavaScript too.
_STUDY = r"(?:study|studies|exam\w*|films?|radiographs?|x-?rays?|cxr|imag\w+|ct|scans?)"
_DATE = (
    r"(?:yesterday|earlier|admission|this morning|last (?:night|week|month|year)|xxxx|_+|\d+\w*|may \d+"
    r"|(?:jan|febr?)(?:uary)?|mar(?:ch)?|apr(?:il)?|june?|july?|aug(?:ust)?|(?:sept?|nov|dec)(?:ember)?|oct(?:ober)?"
    r"|\w+ (?:hour|day|week|month|year)s? (?:ago|earlier|before|prior))"
)
COMPARES = (
    r"\b(?:unchanged|again|interim|interval(?! (?:follow|ct|imaging))|redemonstrat\w+|re-demonstrat\w+|no longer"
    r"|(?<!dynamically )(?<!clinically )stable(?! fixation| fusion)|persist(?:s|ed|ing|ent|ently|ence)"
    r"|remains?(?! (?:a |in the diff|possible|unc))|improve(?:d|ment)|improving|worsen(?:ed|ing)|resolv(?:ed|ing)"
    r"|new(?:ly)?|(?:no|without|little) (?:(?:significant|appreciable|relevant|substantial|major) )?change"
    r"|not (?:\w+ly )?changed|as before|(?:removal|clearing|progression|development) of"
    r"|(?<!ensure )(?<!document )(?<!confirm )resolution of"
    r"|(?:has|have) (?:been |now |since |\w+ly )*(?:\w\wcreased|developed|cleared|removed|progressed|grown|advanced)"
    r"|(?:in|de)creas\w+ in (?:size|number)|(?:is|are) now"
    r"|(?:is|are) (?:\w+ly )?(?:larger|smaller|worse)(?! (?:than|on|in|at))"
    r"|previously (?:seen|noted|described|demonstrated|visuali[sz]ed|identified|present)|than before"
    r"|(?:than|seen|present|noted) previously"
    r"|(?:from|to|with|on|since|than|in) (?:the )?(?:priors?|previous|comparison)(?= ?[.,;]| ?$| xxxx)"
    r"|(?<!no )(?<!without )(?<!of )(?:prior|previous|comparison|earlier|preceding|last)(?: chest| outside)?"
    rf" {_STUDY}|comparison (?:is |was )?made|disappear(?:ed|ance)|vanished|(?:has|have|is|are) gone|formerly"
    rf"|previously (?:measur\w+|small|moderate|large|\d+\w*)|{_STUDY} (?:dated|(?:of|from) (?:the )?{_DATE})"
    r"|(?:since|(?:compared|(?<!recommend )(?<!suggest )(?<!no )(?<!for )comparison|relative) (?:to|with|against))"
    rf" (?:(?:the |that of |those of )?{_DATE}|(?:(?!left|right|lateral|frontal|this)[\w'/-]+ ){{0,4}}{_STUDY}))\b"
    r"(?![^.]{0,50}\b(?:helpful|recommended|advised|if available|unavailable|not available)\b)"
)
