"""What the names and the values of some kinds of column look like.

A pattern for a name meets it in lower case, with a space between its words and without its digits.
"""

_PEOPLE = (
    "patient(en|in)?|paciente|u?subj|subject|proband|person|participant|respondent|customer|client"
    "|user|пациент|患者|病人|환자"
)
_ROLES = "doctor|physician|surgeon|nurse|investigator|employee|student|mother|father|(next of )?kin"
_THINGS = "member|case|fall|record|sample|study|encounter|hosp|hospital|account|acct|nhs|chart|seq"
_NUMBERED = "no|nr|num|number|nummer|nbr|key|番号|编号|번호"
_ID = "id|uuid|guid|mrn|ssn|编号"

ID_NAME = (
    rf"({_ID}|unnamed|rownames)( .*)?|.* ({_ID})|#|seqn|pnr|medrec|id({_NUMBERED})"
    rf"|({_PEOPLE}|pat|pt|cust) ?(id|{_NUMBERED}|code)|({_THINGS}|visit|resp|hh|[epsr])id"
)
LIKELY_ID_NAME = rf"{_PEOPLE}|({_THINGS}) ?({_NUMBERED})"
POSSIBLE_ID_NAME = (
    rf"(.* )?({LIKELY_ID_NAME}|{_NUMBERED}|index|idx|row|code|serial|name|email|phone|ticket"
    r"|record|case|sample|account|序号|\w*nummer)"
)
PERSON_NAME = (
    rf"(.* )?({_PEOPLE}|{_ROLES}|pat|pt|inv|first|last|full|given|family|middle|maiden|sur|fore"
    r"|nick|contact|vor|nach|[fl])( s)? ?name?|name (first|last)"
    r"|.*(initials|姓名|氏名|名前|이름|성명)"
    r"|(nom|pr[eé]nom|nombre|apellidos?|nome|cognome|naam|nazwisko|фио|фамилия|имя)"
    rf"( .*({_PEOPLE}))?|({_PEOPLE})[名명]"
)
ROLE_NAME = rf"name|{_PEOPLE}|{_ROLES}|attending|(seen|entered|signed|created) by"
PHONE_NAME = (
    rf"(.* )?((tele|cell)?phone|tel|telefono?|mobile|fax|passport|电话|電話)( ?({_NUMBERED}))?"
)
ADDRESS_NAME = r"(.* )?(address|addr|street|adresse|anschrift|direcci[oó]n|地址|住所)( line)?"
DATE_NAME = (
    r"(?!.*(to date|days|since|candidate|update))((date|fecha)( .*)?"
    r"|.*(date|dob|dod|datetime|timestamp|datum|dt[cm]?|admitted|日期|年月日))"
)
MEASURE_NAME = (
    r"(.* )?(age|weight|price|cost|amount|amt|income|revenue|sales|salary|balance|value|total|count"
    r"|population|load|volume|rbc|wbc|platelets)( .*)?"
)
CODE_NAME = r"(.* )?(zip|zipcode|postcode|postal|plz|cpt|drg|snomed|loinc|fips|code|icd)|icd .*"

_MONTH = (
    "(jan(uary)?|feb(ruary)?|mar(ch)?|apr(il)?|may|june?|july?|aug(ust)?|sep(t|tember)?"
    "|oct(ober)?|nov(ember)?|dec(ember)?)"
)
_YYYY, _MM, _DD = r"(18|19|20)\d\d", "(0[1-9]|1[0-2])", r"(0[1-9]|[12]\d|3[01])"
DATE = (
    rf"(?i)({_YYYY}[-/.]\d\d?[-/.]\d\d?|\d\d?[-/.]\d\d?[-/.](\d\d|{_YYYY})|{_YYYY}[-/]{_MM}"
    rf"|(\w+,? )?(\d+\w?\w?[-/ .]*)?{_MONTH}[-/ .,]*\d+\w?\w?([-, ]+\d+)?|{_MM}[-/]{_YYYY}"
    rf"|\d\d?\.? (de )?[^\W\d]{{3,}}\.? (de )?{_YYYY}|{_YYYY} ?[年년].*|{_YYYY}{_MM}{_DD}"
    r"|\d\d?:\d\d:\d\d|[0-2]\d:[0-5]\d)([t ,:.+].*)?"
)
DIGIT_DATE = rf"{_YYYY}{_MM}{_DD}(\d{{4}}|\d{{6}})?"
POSSIBLE_DIGIT_DATE = rf"{_YYYY}{_MM}|\d?\d{_MM}{_YYYY}|(0?[1-9]|1[0-2]){_DD}{_YYYY}"

_RANGE = rf"\d+[01] ?- ?[1-9][\d ]*[09]\b|^\d+\.\d+ ?-|{_YYYY} ?[-/] ?{_YYYY}"
DETAIL = (
    r".*(\w@[\w.-]+\.\w|https?://|www\.).*|(\d{1,3}\.){3}\d{1,3}"  # email, web and IP address
    rf"|(?!.*({_RANGE}))(.*[^\W\d]:? )?\+?([ ()./-]{{0,2}}\d){{7,}}( .*|x\d+)?"  # phone
    r"|(?=(.*\d){6})([A-Z\d]{9,}|[A-Z]{2}\d\d( [A-Z\d]{1,4}){3,})"  # national number, IBAN
    r"|[\da-fA-F-]{24,}"  # UUID or hash
)
ADDRESS = (
    r"(?i)\d+\w?,? (rue|via|.+ (street|st|road|rd|avenue|ave|blvd|court|lane|close|place))\b.*"
    r"|(calle .*|via .*|.*(straße|strasse|str\.)) \d.*"
    r"|[a-z]{1,2}\d[a-z\d]? \d[a-z]{2}"  # a British postcode
)
SURNAME_FIRST = r"[^\W\da-z]\w+, [^\W\da-z][^\W\dA-Z]+"
A_NAME = (
    r"(.*, )?(Mr|Mrs|Ms|Miss|Dr|Prof|Herr|Frau|Mme)\.? [^\Wa-z].*"
    r"|\w{3,} ([^\W\da-z]\. ?){2}|([^\W\da-z]\. ?){2}\w{3,}"  # with initials
    "|[王李张刘陈杨赵吴徐孙朱胡郭김박최].{1,2}|(佐藤|鈴木|高橋|田中|伊藤|渡辺|山本|山田|中村).{1,4}"
    "|(.*, )?(Adam|Ahmed|Alice|Ana|Andrew|Ann[ae]?|Barbara|Ben|Bob|Carlos|Carol|Charles|Daniel"
    "|David|Elizabeth|Emily|Emma|Eva|Fatima|Hans|Helen|Ivan|James|Jane|Jean|Jennifer|John|Jos[eé]"
    "|Joseph|Juan|Julia|Karen|Laura|Linda|Lisa|Mari[ae]|Mary|Michael|Mohammed|Olga|Patricia|Paul"
    r"|Peter|Priya|Richard|Robert|Sarah?|Sofia|Susan|Thomas|Tom|Wei|William)( \S+){0,2}"
)
