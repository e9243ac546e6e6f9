"""The English names of Whisper's languages, which a checkpoint may give in place of a code."""

# Each item is a code and its names, in which `_` stands for a space.
_NAMES = """
af=afrikaans am=amharic ar=arabic as=assamese az=azerbaijani ba=bashkir be=belarusian bg=bulgarian
bn=bengali bo=tibetan br=breton bs=bosnian ca=catalan,valencian cs=czech cy=welsh da=danish
de=german el=greek en=english es=castilian,spanish et=estonian eu=basque fa=persian fi=finnish
fo=faroese fr=french gl=galician gu=gujarati ha=hausa haw=hawaiian he=hebrew hi=hindi hr=croatian
ht=haitian,haitian_creole hu=hungarian hy=armenian id=indonesian is=icelandic it=italian ja=japanese
jw=javanese ka=georgian kk=kazakh km=khmer kn=kannada ko=korean la=latin
lb=letzeburgesch,luxembourgish ln=lingala lo=lao lt=lithuanian lv=latvian mg=malagasy mi=maori
mk=macedonian ml=malayalam mn=mongolian mr=marathi ms=malay mt=maltese my=burmese,myanmar ne=nepali
nl=dutch,flemish nn=nynorsk no=norwegian oc=occitan pa=panjabi,punjabi pl=polish ps=pashto,pushto
pt=portuguese ro=moldavian,moldovan,romanian ru=russian sa=sanskrit sd=sindhi si=sinhala,sinhalese
sk=slovak sl=slovenian sn=shona so=somali sq=albanian sr=serbian su=sundanese sv=swedish sw=swahili
ta=tamil te=telugu tg=tajik th=thai tk=turkmen tl=tagalog tr=turkish tt=tatar uk=ukrainian ur=urdu
uz=uzbek vi=vietnamese yi=yiddish yo=yoruba yue=cantonese zh=chinese,mandarin
"""


def get_language_code(language: str) -> str:
    """Returns `"hi"` for `"Hindi"`, `"hi"` or `"<|hi|>"`. An unknown name is returned as a code."""
    language = language.lower().strip("<|>")
    for item in _NAMES.split():
        code, names = item.split("=")
        if language.replace(" ", "_") in names.split(","):
            return code
    return language
