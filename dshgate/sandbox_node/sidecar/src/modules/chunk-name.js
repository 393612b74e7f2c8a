/**
 * The file, less its extension, that holds a shared module.
 * @param {string} specifier
 */
export const chunkName = specifier => specifier.replace('@deepseek-ai/', '').replaceAll('/', '+')
