// Runs before the page is drawn, so that it never flashes in the other theme.
{
    const system = matchMedia('(prefers-color-scheme: dark)');
    const isDark = () => (localStorage.theme ? localStorage.theme === 'dark' : system.matches);
    const apply = () => {
        document.documentElement.dataset.theme = isDark() ? 'dark' : 'light';
        document.getElementById('theme')?.replaceChildren(isDark() ? 'Light' : 'Dark');
        dispatchEvent(new Event('theme'));
    };
    apply();
    system.onchange = apply;
    addEventListener('DOMContentLoaded', () => {
        apply();
        document.getElementById('theme').onclick = () => {
            localStorage.theme = isDark() ? 'light' : 'dark';
            apply();
        };
    });
}
