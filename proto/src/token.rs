//! Bearer tokens, as both sides read them.

/// One on each line. The error quotes nothing.
pub fn parse(file: &[u8]) -> Result<Vec<&str>, String> {
    let text = str::from_utf8(file).map_err(|_| "a token must be saved as plain ASCII")?;
    let lines = text.trim_start_matches('\u{feff}').lines().map(str::trim);
    let tokens: Vec<_> = lines.filter(|line| !line.is_empty()).collect();
    if tokens.iter().any(|token| !token.bytes().all(|byte| byte.is_ascii_graphic())) {
        return Err("a token may have only ASCII letters, digits and punctuation".into());
    }
    if tokens.is_empty() { Err("it holds no token".into()) } else { Ok(tokens) }
}
